"""Ten few-shot maths prompts at temperature 0, once together and once one at a time.

With `from vllm import LLM, SamplingParams`, this is a vLLM script.
"""

import argparse

from jaxinfer import LLM, SamplingParams

EXAMPLES = """Question: A shelf holds 4 rows of 9 jars. How many jars are on it?
Answer: There are 4 rows of 9 jars, and 4 * 9 = 36. The answer is 36.

Question: A rope of 50 m is cut into pieces of 5 m. Three are used. How many are left?
Answer: The rope gives 50 / 5 = 10 pieces, and 10 - 3 = 7. The answer is 7.

"""
QUESTIONS = [
    "A baker makes 12 trays of 8 rolls and sells 70 rolls. How many are left?",
    "A train covers 180 km in 3 hours. How far does it go in 5 hours at that speed?",
    "A tank holds 240 litres and is a quarter full. How many litres will fill it?",
    "Tickets cost $7 for adults and $4 for children. What do 3 adults and 5 children pay?",
    "A book has 312 pages. A reader finishes 26 a day. How many days does the book take?",
    "A field is 14 m long and 9 m wide. How long is a fence around it?",
    "A coat costs $80 and is reduced by 15%. What does it cost now?",
    "Six friends share 45 marbles and 27 beads equally. How many things does each get?",
    "A farm has 18 hens, and each lays 5 eggs a week. How many eggs is that in 4 weeks?",
    "A bus leaves with 31 people. At one stop 9 get off and 14 get on. How many are on it?",
]


def answers(model: str, quantization: str | None, max_num_seqs: int) -> list[tuple[str, float | None]]:
    llm = LLM(model=model, quantization=quantization, max_num_seqs=max_num_seqs)
    prompts = [f"{EXAMPLES}Question: {question}\nAnswer:" for question in QUESTIONS]
    outputs = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=100, logprobs=0))
    return [(output.outputs[0].text, output.outputs[0].cumulative_logprob) for output in outputs]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantization", choices=("int8", "fp8"))
    args = parser.parse_args()
    runs = [answers(args.model, args.quantization, max_num_seqs) for max_num_seqs in (10, 1)]
    differing = [pair for pair in zip(*runs, strict=True) if pair[0] != pair[1]]
    for together, alone in differing:
        print(f"together: {together}\nalone:    {alone}")
    print(f"{len(differing)} of {len(QUESTIONS)} answers differ")
