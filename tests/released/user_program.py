"""A user's own worker and scheduler, as the manual describes them. Prints what they saw as JSON."""

import json
import sys

from vllm_ddtree.spec_decode import TreeScheduler, TreeWorker


class OwnWorker(TreeWorker):
    def own_rank(self):
        return self.rank


class OwnScheduler(TreeScheduler):
    num_steps = 0

    def schedule(self, *args, **kwargs):
        OwnScheduler.num_steps += 1
        return super().schedule(*args, **kwargs)


def main(arguments, prompt):
    from vllm import LLM, SamplingParams

    llm = LLM(**arguments, worker_cls=f"{__name__}.OwnWorker", scheduler_cls=OwnScheduler)
    llm.collective_rpc("ddtree_trace", args=(True,))
    params = SamplingParams(temperature=0, max_tokens=32)
    (output,) = llm.generate({"prompt_token_ids": prompt}, params)
    return {
        "tokens": output.outputs[0].token_ids,
        "steps": llm.collective_rpc("ddtree_trace", args=(False,))[0],
        "ranks": llm.collective_rpc("own_rank"),
        "num_scheduled": OwnScheduler.num_steps,
        "metrics": [[metric.name, metric.labels] for metric in llm.get_metrics()],
    }


if __name__ == "__main__":
    print(f"\nSEEN {json.dumps(main(*map(json.loads, sys.argv[1:])))}")
