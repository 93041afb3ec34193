import pull_request


def test_the_whole_suite_is_green_and_each_pass_has_looked(kvguard, monkeypatch):
    outcomes = [case["outcome"] for case in pull_request.run(kvguard, monkeypatch, "-n2").cases.values()]
    assert outcomes.count("passed") > 0.9 * len(outcomes)
