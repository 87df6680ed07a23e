import random

import pytest

from kvfold.engine.drafting.pace import Pace


@pytest.mark.parametrize(("batch", "row_cost"), [(1, 0.03), (1, 0.3), (16, 0.9)])
def test_a_rows_cost_is_found_on_a_machine_whose_speed_drifts(batch, row_cost):
    pace, draws = Pace(batch), random.Random(0)
    for step in range(200):
        plain = (0.05, 0.09)[step // 40 % 2] * draws.uniform(0.98, 1.02)
        drafted = 0 if pace.needs_plain_step else draws.randrange(5 * batch)
        pace.observe(drafted, 0, 0, plain * (1 + row_cost * drafted / batch))
        if step % 40 == 39:
            assert pace.row_cost == pytest.approx(row_cost, rel=0.15, abs=0.03)
            assert pace.in_tokens(plain) == pytest.approx(batch, rel=0.15)


def test_drafts_of_one_length_are_sometimes_left_out_and_a_prompt_starts_the_timing_again():
    pace, plain_steps = Pace(1), 0
    for _ in range(200):
        drafted = 0 if pace.needs_plain_step else 2
        plain_steps += not drafted
        pace.observe(drafted, drafted, 0, 0.1 + 0.05 * drafted)
    assert plain_steps == 4
    assert pace.row_cost == pytest.approx(0.5, abs=0.08)  # seven differences have yet to outweigh the first guess
    assert pace.gain == pytest.approx(1.5, abs=0.1)
    pace.interrupt()
    assert pace.needs_plain_step
