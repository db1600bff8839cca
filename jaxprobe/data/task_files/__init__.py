"""Labelled sentences and words, as `--task_data` names them."""
