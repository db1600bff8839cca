"""From a corpus and labels to the languages, sentences and tasks that are held out."""
