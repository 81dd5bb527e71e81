"""An OpenAI client for a server that runs DDTree. Nothing in a client changes.

Start the server from the repository's root; without a GPU, put VLLM_DDTREE_PLATFORM=cpu in front:

    vllm serve HuggingFaceTB/SmolLM2-135M-Instruct --host 127.0.0.1 --speculative-config \
        '{"method": "ddtree", "model": "vllm_ddtree/demo_drafter", "num_speculative_tokens": 15}'

Then run `python examples/serve_client.py [QUESTION]`.
"""

import argparse
import os
import sys

from openai import APIConnectionError, OpenAI


def main() -> None:
    parser = argparse.ArgumentParser(description="Stream an answer from a vLLM server.")
    parser.add_argument("question", nargs="?", default="What is the sum of 18, 25 and 7?")
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
    args = parser.parse_args()

    client = OpenAI(base_url=args.url, api_key=os.environ.get("VLLM_API_KEY", "none"))
    try:
        model = client.models.list().data[0].id
    except APIConnectionError:
        sys.exit(f"No server answers at {args.url}; start one as the top of this file shows.")
    stream = client.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": args.question}],
        temperature=0,
        max_tokens=128,
        stream=True,
    )
    for chunk in stream:
        print(chunk.choices[0].delta.content or "", end="", flush=True)
    print()


if __name__ == "__main__":
    main()
