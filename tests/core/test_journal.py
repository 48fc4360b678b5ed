from fedcl.core.journal import Journal


def test_a_line_that_was_cut_short_is_not_read_and_is_written_over(tmp_path):
    journal = Journal(tmp_path / "log")
    assert journal.lines() == []
    journal.path.write_bytes(b"cut sh")
    journal.append("first")
    with journal.path.open("ab") as file:
        file.write(b"seco")
    assert journal.lines() == [b"first"]
    journal.append("third")
    assert journal.path.read_bytes() == b"first\nthird\n"
