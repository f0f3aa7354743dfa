from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

from tests.server.serving import HELLO, stepping
from tests.support import CONTEXT, EOS, random_tokens, reference_logprobs, tiny_model

LONG = {"max_tokens": 60, "ignore_eos": True, "return_token_ids": True}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_openai_client(server):
    client, asked = server.client, {"model": "tiny", "prompt": ["ab", "c"], "n": 2, "seed": 0, "max_tokens": 40}
    assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id] == ["tiny"]
    whole = client.completions.create(**asked)
    *chunks, last = client.completions.create(**asked, stream=True, stream_options={"include_usage": True})
    assert [choice.index for choice in whole.choices] == [0, 1, 2, 3]
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.text for part in own) == choice.text
        assert [part.finish_reason for part in own if part.finish_reason] == [choice.finish_reason]
    assert (last.choices, last.usage, whole.usage.prompt_tokens) == ([], whole.usage, 3)
    assert whole.choices[2].text == server.choice(prompt="c", seed=0, max_tokens=40)["text"]
    with pytest.raises(openai.NotFoundError) as caught:
        client.completions.create(model=str(tiny_model()), prompt="")
    assert caught.value.code == "model_not_found" and caught.value.request_id


def test_stream_headers_and_running_usage(server):
    response = server.http.post("/v1/completions", json={"stream": True}, headers={"x-request-id": "mine-1"})
    wanted = {"cache-control": "no-cache", "x-accel-buffering": "no", "x-request-id": "mine-1"}
    assert wanted.items() <= dict(response.headers).items()
    chunks = server.chunks(prompt="a", **LONG, stream_options={"continuous_usage_stats": True})
    counts = np.cumsum([len(chunk["choices"][0]["token_ids"]) for chunk in chunks]).tolist()
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == counts and counts[-1] == 60


def test_scores_match_transformers_as_lm_eval_asks_for_them(server):
    prompts = [random_tokens(CONTEXT, 1), random_tokens(5, 2), [7]]
    choices = server.whole(prompt=prompts, echo=True, logprobs=1, max_tokens=1, temperature=0)["choices"]
    for prompt, choice in zip(prompts, choices, strict=True):
        scores, expected = choice["logprobs"], reference_logprobs(tiny_model(), prompt)
        assert {len(column) for column in scores.values()} == {len(prompt) + 1}
        assert scores["token_logprobs"][0] is scores["top_logprobs"][0] is None
        wanted = expected[np.arange(len(prompt)), [*prompt[1:], expected[-1].argmax()]]
        np.testing.assert_allclose(scores["token_logprobs"][1:], wanted, atol=1e-3)
        np.testing.assert_allclose(
            [max(top.values()) for top in scores["top_logprobs"][1:]], expected.max(1), atol=1e-3
        )
        assert scores["token_logprobs"][-1] == max(scores["top_logprobs"][-1].values())


def test_a_generated_end_token_is_scored_but_not_shown(server):
    choice = server.choice(prompt="ab", echo=True, logprobs=0, logit_bias={EOS: 100})
    assert (choice["text"], choice["finish_reason"]) == ("ab", "stop")
    assert choice["logprobs"]["tokens"] == ["a", "b", "<|endoftext|>"]
    assert choice["logprobs"]["token_logprobs"][-1] < -1  # from before the bias


def test_offsets_count_characters_in_both_modes(server):
    asked = {"prompt": "né 猫", "echo": True, "logprobs": 1, "top_k": 1, **LONG}
    whole = server.choice(**asked)
    with stepping(server.runtime):
        parts = [chunk["choices"][0] for chunk in server.chunks(**asked)]
    assert whole["logprobs"]["text_offset"][:8] == [0, 1, 1, 2, 3, 3, 3, 4]
    assert whole["text"] == "".join(part["text"] for part in parts) and whole["text"].startswith("né 猫")
    for name, column in whole["logprobs"].items():
        assert column == [value for part in parts for value in part["logprobs"][name]]


def test_only_scoring(server):
    choice = server.choice(prompt="abc", echo=True, logprobs=2, max_tokens=0)
    assert (choice["text"], choice["logprobs"]["tokens"]) == ("abc", ["a", "b", "c"])
    assert server.choice(prompt="abc", max_tokens=0)["text"] == ""


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"seed": 0}])
def test_a_reply_is_the_same_alone_in_a_crowd_and_from_the_cache(server, sampling):
    prompt = random_tokens(100, 10 + len(str(sampling)))
    cold = server.whole(prompt=prompt, logprobs=2, **sampling, **LONG)
    with ThreadPoolExecutor(8) as pool:
        prompts = [random_tokens(20 * size, size) for size in range(1, 8)] + [prompt]
        *_, warm = pool.map(lambda each: server.whole(prompt=each, logprobs=2, **sampling, **LONG), prompts)
    assert warm["choices"] == cold["choices"]
    assert [each["usage"]["prompt_tokens_details"]["cached_tokens"] for each in (cold, warm)] == [0, 96]


def test_samples_are_independent(server):
    for seed in (None, 5):
        choices = server.whole(prompt="a", n=8, seed=seed, temperature=5, **LONG)["choices"]
        assert len({choice["token_ids"][0] for choice in choices}) > 3
    assert server.choice(prompt="a", **LONG)["text"] != server.choice(prompt="a", **LONG)["text"]


def test_sampling_options_are_honoured(server):
    def tokens(**options):
        return server.choice(prompt="a", **(LONG | options))["token_ids"]

    greedy = tokens(temperature=0)
    assert tokens(top_p=0) == tokens(top_k=1) == tokens(min_p=1) == greedy
    assert tokens(top_k=10**9, seed=1) == tokens(seed=1, top_p=None, unknown_field=3)
    for penalty in ("presence_penalty", "frequency_penalty", "repetition_penalty"):
        assert len(set(tokens(temperature=0, **{penalty: 2}))) > len(set(greedy))
    assert tokens(temperature=0, stop_token_ids=[greedy[5]]) == greedy[: greedy.index(greedy[5]) + 1]
    assert len(tokens(ignore_eos=False, logit_bias={EOS: 100}, min_tokens=7)) == 8
    assert server.whole(prompt="a", ignore_eos=True)["usage"]["completion_tokens"] == 16
    special = {"prompt": "a", "max_tokens": 1, "logit_bias": {257: 100}}
    assert [server.choice(**special, skip_special_tokens=skip)["text"] for skip in (True, False)] == [
        "",
        "<|im_start|>",
    ]


def test_a_stop_string_cuts_the_text_and_the_count(server):
    asked = {"prompt": "a", "max_tokens": 150, "logit_bias": {65: 100}, "stop": [*"vwxyz", "AAA"]}
    for last in (server.whole(**asked), server.chunks(**asked, stream_options={"include_usage": True})[-1]):
        assert last["usage"]["completion_tokens"] == 3
    assert server.choice(**asked) == {"index": 0, "text": "", "logprobs": None, "finish_reason": "stop"}


def test_the_edge_of_the_context(server):
    for size, made in ((CONTEXT - 2, 2), (CONTEXT - 1, 1), (CONTEXT, 1)):
        reply = server.whole(prompt="a" * size, max_tokens=1000, ignore_eos=True)
        assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (made, "length")
    error = server.post(prompt="a" * (CONTEXT + 1), stream=True).json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert str(CONTEXT) in error["message"] and str(CONTEXT + 1) in error["message"]
    assert server.choice(prompt="a" * 500 + "bc", truncate_prompt_tokens=3, echo=True, max_tokens=0)["text"] == "abc"


def test_sliding_past_the_context(server):
    asked = {"prompt": "a", **LONG, "max_tokens": 500, "context_overflow": "slide"}
    choice = server.choice(**asked)
    assert len(choice["token_ids"]) == 500 and 500 - CONTEXT <= choice["dropped_tokens"] < 500
    assert server.chunks(**asked)[-1]["choices"][0]["dropped_tokens"] == choice["dropped_tokens"]


def test_any_max_tokens_is_clamped(server):
    assert server.whole(prompt="a", max_tokens=2**63 - 1, ignore_eos=True)["usage"]["total_tokens"] == CONTEXT


def test_a_huge_prompt_is_echoed_and_slides(server):
    prompt = "né 猫 " * 30000
    choice = server.choice(prompt=prompt, echo=True, context_overflow="slide", max_tokens=300, seed=0)
    assert choice["text"].startswith(prompt) and choice["dropped_tokens"] >= 240000 - CONTEXT


def test_an_empty_prompt_starts_a_document(server):
    empty, spelled = server.choice(prompt="", seed=0, **LONG), server.choice(prompt=[EOS], seed=0, **LONG)
    assert (empty, empty["prompt_token_ids"], len(empty["token_ids"])) == (spelled, [EOS], 60)


def test_tokenizer_routes(server):
    tokenized = server.http.post("/tokenize", json={"prompt": "a" * 500 + "<|endoftext|>"}).json()
    assert (tokenized["tokens"][-2:], tokenized["count"], tokenized["max_model_len"]) == ([97, EOS], 501, CONTEXT)
    tokens = server.http.post("/tokenize", json={"messages": HELLO}).json()["tokens"]
    prompt = server.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
    assert prompt == "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    assert server.http.post("/detokenize", json={"tokens": [-1]}).status_code == 400
    info = server.http.get("/tokenizer_info").json()
    assert (info["eos_token"], info["pad_token"]) == ("<|endoftext|>", None) and "im_start" in info["chat_template"]


def schema(definition):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": definition}}}


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"temperature": -1}, "temperature", "between 0"),
        ({"temperature": "hot"}, "temperature", "number"),
        ({"max_tokens": -1}, "max_tokens", "between"),
        ({"prompt": []}, "prompt", "empty"),
        ({"prompt": [1, "a"]}, "prompt", "integer"),
        ({"prompt": [259]}, "prompt", "0..258"),
        ({"prompt": [[1], [-1]]}, "prompt", "0..258"),
        ({"prompt": ["a"] * 600, "n": 2}, "prompt", "1024"),
        ({"prompt": "a" * 10**6}, "prompt", "at least 32256 tokens, but the model's context is 192"),
        ({"messages": [{"role": "user", "content": "a" * 10**4}] * 100}, "prompt", "at least 32185 tokens"),
        ({"n": 129}, "n", "128"),
        ({"stop": ["a"] * 65}, "stop", "64"),
        ({"stop": "a" * 257}, "stop", "256"),
        ({"logprobs": 21}, "logprobs", "20"),
        ({"logit_bias": {"999": 1}}, "logit_bias", "0..258"),
        ({"suffix": "a"}, "suffix", "not supported"),
        ({"best_of": 3}, "best_of", "not supported"),
        ({"context_overflow": "slide", "max_tokens": 10**6}, "max_tokens", "65536"),
        ({"context_overflow": "slide", "max_tokens": 60000, "n": 2, "logprobs": 20}, "max_tokens", "limit"),
        (schema({"enum": list(range(20000))}), "response_format", "65536"),
        (schema({"type": "array", "uniqueItems": True}), "response_format", "uniqueItems"),
        (schema({"$ref": "#/$defs/missing"}), "response_format", "missing"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "needs"),
        ({"messages": []}, "messages", "at least 1"),
        ({"messages": [{"role": "robot"}]}, "messages", "robot"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages", "image_url"),
        ({"messages": HELLO, "top_logprobs": 2}, "top_logprobs", "logprobs"),
        ({"messages": HELLO, "add_special_tokens": True}, "add_special_tokens", "not supported"),
        ({"messages": HELLO, "tool_choice": "required"}, "tool_choice", "tools"),
    ],
)
def test_bad_input_is_refused_by_name(server, body, param, words):
    response = server.post(**body, stream=True)
    error = response.json()["error"]
    assert (response.status_code, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert words in error["message"]


def test_bodies_as_people_send_them(server):
    def status(content):
        return server.http.post("/v1/completions", content=content).status_code

    assert status(b'\xef\xbb\xbf{"prompt": "a"}\r\n') == 200
    assert {status(each) for each in (b"", b"{", b"[]", b'{"prompt": "\xe9"}', b'{"top_p": NaN}', b"[" * 9999)} == {400}
    assert status(b" " * (5 << 20)) == status(iter([b" " * (1 << 20)] * 5)) == 413
    assert server.http.get("/v1/completions").json()["error"]["message"].startswith("Method Not Allowed")
    assert server.http.get("/nowhere").json()["error"]["type"] == "not_found_error"
