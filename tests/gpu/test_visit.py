from gpu import visit
from gpu.visit import Stage


def test_it_goes_on_after_a_failure_and_a_hang_and_writes_as_it_goes(tmp_path):
    report = tmp_path / "report"
    stages = [
        Stage("fails", 0, "echo $((6 * 7)); exit 3"),
        Stage("hangs", 0, "trap '' INT; sleep 60 & sleep 60"),
        Stage("reads the report", 58.5, f"grep -q '^42' {report}"),
    ]
    assert not visit.visit(stages, report, seconds=60)
    summary = "fails: FAILED with status 3\nhangs: OUT OF TIME\nreads the report: passed\n"
    assert report.read_text().endswith(summary)


def test_without_a_gpu_nothing_is_said_to_have_passed(tmp_path):
    stages = [Stage("machine", 5, "false", is_essential=True), Stage("tests", 5, "true")]
    assert not visit.visit(stages, tmp_path / "report", seconds=10)
    assert (tmp_path / "report").read_text().endswith("tests: NOT RUN\n")


def test_the_stages_fit_in_eight_minutes():
    assert sum(stage.seconds for stage in visit.stages()) <= visit.SECONDS < 8 * 60
