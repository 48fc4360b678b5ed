from fedcl.results import RunFolder
from fedcl.sites.server.prometheus import StatusCollector


def test_counters_begin_at_zero_and_do_not_fall_when_rounds_are_taken_back(tmp_path):
    def play(rounds):
        columns = ["round", "wall_s", "up_bytes", "down_bytes", "peer_bytes"]
        rows = [(number, 1, 100, 7, 0) for number in range(1, rounds + 1)]
        RunFolder(tmp_path).write_table("rounds.csv", columns, rows)

    def scrape_after(rounds):
        play(rounds)
        found = {s.name: s.value for family in collector.collect() for s in family.samples}
        return found["fedcl_up_bytes_total"], found["fedcl_down_bytes_total"]

    play(10)
    collector = StatusCollector(tmp_path)
    scrapes = [scrape_after(rounds) for rounds in (10, 13, 11, 12)]
    assert scrapes == [(0, 0), (300, 21), (300, 21), (400, 28)]
