from tests.platforms.killing import assert_goes_on_as_if_never_killed, kill_a_run


def test_a_killed_run_resumes_exactly(tmp_path):
    store, held = tmp_path / "store", 0
    for delay in (0, 0.003, 0.02):
        reported = kill_a_run(store, delay)
        assert reported > held
        held = assert_goes_on_as_if_never_killed(store)
        assert held >= reported
