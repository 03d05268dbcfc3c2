from mlbase.progress import progress_bar, show_progress


def test_nested_bars_leave_no_cursor_codes_in_a_log(capsys):
    with show_progress(), progress_bar("outer", 2), progress_bar("inner", 2) as inner:
        inner.refresh()
    log = capsys.readouterr().err
    assert "inner" in log
    assert "\x1b" not in log
