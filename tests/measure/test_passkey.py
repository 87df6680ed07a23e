from kvfold.measure.passkey import ANSWER_TOKENS, DEPTHS, passkeys
from kvfold.models import load_tokenizer
from tests.tiny_models import save_tiny_model


def test_each_key_lies_at_its_depth_in_a_prompt_that_nearly_fills_the_context(tmp_path):
    tokenizer = load_tokenizer(save_tiny_model(tmp_path))
    trials = passkeys(tokenizer, 4000, 2)
    assert [trial.depth for trial in trials] == [*DEPTHS, *DEPTHS]
    assert len({trial.key for trial in trials}) == 10
    for trial in trials:
        text = tokenizer.decode(trial.prompt)
        assert 3900 < len(trial.prompt) <= 4000 - ANSWER_TOKENS
        assert abs(100 * text.index(trial.key) / len(text) - trial.depth) < 3
