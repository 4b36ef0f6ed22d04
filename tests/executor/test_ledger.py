from hypothesis import given
from hypothesis import strategies as st

from callyard.executor.ledger import MOST_UNFINISHED, Holder, Ledger, Unfinished
from callyard.log.port import Commit

holders = st.sampled_from([None, Holder(0, "aaaaaaaa", 1.5), Holder(3, "bbbbbbbb", 2.5)])
unfinished = st.dictionaries(st.integers(0, 10**6), st.builds(Unfinished, st.booleans(), holders))


@given(unfinished)
def test_a_ledger_survives_its_commit_which_never_passes_unfinished_work(calls):
    ledger = Ledger(10**6 + 1, calls)
    commit = ledger.to_commit()
    assert (Ledger.of(commit), commit.offset) == (ledger, min(calls, default=ledger.read_to))


def test_the_fullest_ledger_fits_kafkas_limit():
    held = [Holder(slot, "a" * 8, 1_800_000_000.5) for slot in range(9)]
    calls = {10**15 + n * 999_999: Unfinished(True, held[n % 9]) for n in range(MOST_UNFINISHED)}
    assert len(Ledger(10**16, calls).to_commit().metadata) < 4096


@given(st.text())
def test_another_clients_commit_means_its_offset_alone(metadata):
    assert Ledger.of(Commit(7, metadata)) == Ledger(7)


def test_a_call_is_finished_if_either_side_saw_it_finish():
    mine = Ledger(5, {1: Unfinished(), 2: Unfinished(), 4: Unfinished()})
    mine.merge(Ledger(4, {0: Unfinished(), 2: Unfinished(is_claimed=True)}))
    assert mine == Ledger(5, {2: Unfinished(is_claimed=True), 4: Unfinished()})
