"""Work in another process."""

import os

import psutil

from jaxprobe.system.helpers import Helper, call_in_helper


def test_a_helper_answers_whatever_it_prints():
    helper = Helper("builtins:print")
    assert helper.call("os:write", 1, b"noise") == 5
    assert helper.call("operator:add", [1], [2]) == [1, 2]


def test_a_failure_gives_none_and_so_does_every_later_call():
    helper = Helper()
    assert helper.call("operator:truediv", 1, 0) is None
    assert helper.call("operator:truediv", 1, 1) is None
    helper.end()
    assert helper.call("operator:truediv", 1, 1) is None


def test_no_process_outlives_its_use():
    process = call_in_helper("os:getpid")
    assert process not in (None, os.getpid())
    assert not psutil.pid_exists(process)
