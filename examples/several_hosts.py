"""One model across the devices of several hosts. Start this once on each, with that host's --process-id:

    python examples/several_hosts.py SOURCE --coordinator HOST:PORT --num-processes 2 --process-id 0

Every process makes the same calls and gets the same results. Each needs the checkpoint, and keeps only its share.
"""

import argparse

import jax
import numpy as np

import qjax

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("source")
parser.add_argument("--coordinator", required=True, help="the address at which process 0 listens")
parser.add_argument("--num-processes", type=int, required=True)
parser.add_argument("--process-id", type=int, required=True)
parser.add_argument("--prompt", default="A class definition")
arguments = parser.parse_args()

jax.distributed.initialize(
    arguments.coordinator, arguments.num_processes, arguments.process_id, coordinator_bind_address=arguments.coordinator
)
llm = qjax.load(arguments.source, tensor_parallel_size=jax.device_count())

greedy = llm.generate(arguments.prompt, max_tokens=12, temperature=0)
print("greedy:", repr(greedy.text))
print("sampled:", repr(llm.generate(arguments.prompt, max_tokens=12, temperature=1.0).text))

prompt = np.array([greedy.prompt_token_ids])
result = qjax.generate_tokens(llm.model, prompt, [prompt.shape[1]], jax.random.key(0), max_tokens=12)
print("generate_tokens:", np.asarray(result.token_ids)[0].tolist())
