from resrun.training.history import Epoch, epochs_since_best, is_worth_keeping

HISTORY = [Epoch(n, None, None, None, 0, top1, 1, 0, True) for n, top1 in enumerate([0.8, 0.9, 0.88, 0.9])]


def test_a_later_epoch_wins_unless_it_is_measurably_worse_than_the_best():
    assert [is_worth_keeping(top1, 100, HISTORY) for top1 in (0.85, 0.86, 0.95)] == [False, True, True]
    assert not is_worth_keeping(0.88, 10_000, HISTORY)


def test_a_tie_does_not_renew_patience():
    assert epochs_since_best(HISTORY) == 2
