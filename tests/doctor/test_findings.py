from coordinator.doctor.findings import Finding, InstanceFindings, as_text, report_of


def test_an_engines_words_stay_on_their_own_line():
    finding = Finding("engine", "failure", "it said: no\n\x1b[2JAffinity works")
    assert as_text(report_of([InstanceFindings("a:1", "m", [finding])])).splitlines() == [
        "a:1 (m)",
        "  FAIL  engine      it said: no??[2JAffinity works",
        "",
        "Affinity would not work everywhere. Failures: 1, warnings: 0.",
    ]
