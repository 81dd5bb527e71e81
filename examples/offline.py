"""DDTree through `LLM.generate`. Only the speculative config differs from plain vLLM.

With a GPU:     python examples/offline.py
Without one:    VLLM_DDTREE_PLATFORM=cpu python examples/offline.py
"""

from importlib.resources import files

from vllm import LLM, SamplingParams

QUESTIONS = [
    "A crate holds 24 bottles. How many bottles are in 7 crates?",
    "Write a Python function that reverses a string.",
]


def main() -> None:
    llm = LLM(
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        speculative_config={
            "method": "ddtree",
            "model": str(files("vllm_ddtree") / "demo_drafter"),
            "num_speculative_tokens": 15,
        },
        max_model_len=2048,
        disable_log_stats=False,
    )
    prompts = [
        llm.get_tokenizer().apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, tokenize=False
        )
        for question in QUESTIONS
    ]
    outputs = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=96))
    for question, output in zip(QUESTIONS, outputs, strict=True):
        print(f"\n> {question}\n{output.outputs[0].text}")

    counts = {metric.name: getattr(metric, "value", 0) for metric in llm.get_metrics()}
    if steps := counts["vllm:spec_decode_num_drafts"]:
        accepted = counts["vllm:spec_decode_num_accepted_tokens"]
        print(f"\n{1 + accepted / steps:.2f} tokens a verify step")


if __name__ == "__main__":
    main()
