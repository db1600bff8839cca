import pydantic
import pytest

from jaxprobe import JaxprobeError
from jaxprobe.config.loading import bundled_configs, from_command_line
from jaxprobe.config.probes import ProbeSettings
from jaxprobe.runs.configs import RunConfig, load_config, load_configs
from jaxprobe.system.memory import parse_size


@pytest.mark.parametrize("name", bundled_configs())
def test_bundled_configs_load_frozen(name):
    for config in load_configs(name, {}):
        assert (config.probe == ProbeSettings()) == (config.design not in ("sentence", "treebank"))
        assert RunConfig.model_validate(config.model_dump(mode="json")) == config
        with pytest.raises(pydantic.ValidationError):
            config.seeds = 2


def test_a_file_with_overrides(tmp_path):
    (path := tmp_path / "mine.toml").write_text(
        'corpus = "texts"\nlayers = [0, "top"]\n[probe]\ndropout = 0.1\nl2 = 0.5\n', "utf-8-sig"
    )
    flags = {"probe.hidden": "[300, 100]", "tasks": "81A, 87A", "probe.reset_misses": "false"}
    overrides = {key: from_command_line(key, text, RunConfig) for key, text in flags.items()}
    config = load_config(path, overrides | {"probe": {"l2": 0.25}})
    assert (config.corpus, config.layers) == (str(tmp_path / "texts"), ("0", "top"))
    assert config.tasks == ("81A", "87A")
    assert config.probe == ProbeSettings(
        hidden=(300, 100), dropout=0.1, l2=0.25, reset_misses=False
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"sentence": 5}, "Did you mean 'sentences'"),
        ({"probe.hiden": [5]}, "Did you mean 'probe.hidden'"),
        ({"dtype": "float16"}, "Did you mean 'bfloat16'"),
        ({"encoders": "mbert"}, r"takes a list, such as \['mbert'\]"),
        ({"tasks": []}, "tasks: it cannot be empty"),
        ({"seeds": 0}, "seeds: it should be greater than 0"),
        ({"probe.dropout": 1}, "probe.dropout"),
        ({"probe.learning_rate": "nan"}, "probe.learning_rate"),
        ({"probe.hidden": []}, "heads=linear"),
        ({"memory_limit": "8"}, "such as 8GB"),
    ],
)
def test_bad_values_are_named(overrides, message):
    with pytest.raises(JaxprobeError, match=message):
        load_config("demo", overrides)


def test_sizes():
    assert [parse_size(text) for text in ("8GB", "1.5 g", "512MiB")] == [8e9, 1.5e9, 2**29]
