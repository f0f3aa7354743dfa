"""Time whole replies with and without speculation, and check that they are the same. The prompts are model-written.

python -m benchmarks.speculation [--model MODEL] [--precision int8] [--temperature 0]
"""

import argparse
import statistics
import time

import tokenmill

NOTICE = (
    "The library will be closed on Monday for repairs to the roof. Books that are due on that day can be returned on "
    "Tuesday without a fine. The reading room on the second floor will stay shut until the end of the month, and the "
    "children's story hour moves to the town hall. We thank all of our readers for their patience while the "
    "work goes on."
)
REPORT = (
    "Our team finished the migration of the billing service last week. The new system handles twice as many requests "
    "and costs less to run. Two customers reported wrong invoices on the first day, and both problems were fixed "
    "within an hour. Next month we plan to move the search service and to retire the old servers in the basement."
)
CODE = """def total_price(items, tax_rate):
    subtotal = 0
    for item in items:
        if item["quantity"] > 0:
            subtotal += item["price"] * item["quantity"]
    discount = 0.1 * subtotal if subtotal > 100 else 0
    return round((subtotal - discount) * (1 + tax_rate), 2)
"""
ORDERS = (
    "Order 1041: two oak dining chairs, shipped to the north warehouse on 3 March.\n"
    "Order 1042: one glass coffee table, shipped to the harbour shop on 5 March.\n"
    "Order 1043: six linen cushions, shipped to the north warehouse on 9 March.\n"
    "Order 1044: one brass floor lamp, shipped to the station shop on 12 March.\n"
)
LETTER = (
    "Dear Ms Patel, thank you for you're letter of 4 June. We has received the damaged parcel and will send a "
    "replacement within five working days. You do not need to return the packaging. If the new item does not arrive "
    "by the end of next week, please call our support desk and quote the reference number above."
)
RIVER = (
    "The river rises in the northern hills and flows south for three hundred kilometres before it reaches the sea. "
    "Along its banks farmers grow wheat, barley and sunflowers. In spring the melting snow often floods the lower "
    "valley, so most villages were built on higher ground. A new bridge was opened last year."
)
STACK = """class Stack:
    def __init__(self):
        self.items = []

    def push(self, item):
        self.items.append(item)

    def pop(self):
        if not self.items:
            raise IndexError('empty')
        return self.items.pop()
"""
PROMPTS = {
    "rewriting": [
        f"Correct the spelling in this text:\n\n{NOTICE.replace('library', 'libary').replace('their', 'thier')}",
        f"Rewrite this text, changing Monday to Friday:\n\n{NOTICE}",
        f"Fix the grammar of this paragraph:\n\n{REPORT.replace('handles', 'handle').replace('were', 'was')}",
        f"Rewrite this paragraph to be more formal:\n\n{REPORT}",
        f"Rename the variable subtotal to amount in this function:\n\n{CODE}",
        f"Add a docstring to this function:\n\n{CODE}",
    ],
    "rewriting, never tuned on": [
        f"Proofread this letter:\n\n{LETTER}",
        f"Rewrite this letter, replacing Patel with Jones:\n\n{LETTER}",
        f"Rewrite this text in the past tense:\n\n{RIVER}",
        f"Rewrite this text, changing kilometres to miles:\n\n{RIVER}",
        f"Add type hints to this code:\n\n{STACK}",
        f"Rename items to values in this class:\n\n{STACK}",
    ],
    "extraction": [
        f"{ORDERS}\nList every order above with its items and where it was shipped.",
        f"{ORDERS}\nExtract the orders as a JSON list.",
        f"{NOTICE}\n\nExtract each sentence of the text above as a bullet point.",
        f"{REPORT}\n\nQuote the sentences that mention customers or servers.",
        f"Extract the key facts from this text:\n\n{REPORT}",
    ],
    "free text": [
        "Write a short story about a lighthouse keeper.",
        "Why is the sky blue?",
        "Give me advice for a first job interview.",
        "Describe a market in winter.",
    ],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", default="int8")
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    seconds = {}
    for _ in range(options.runs):
        # Loaded anew, so that no prompt is in the prefix cache.
        models = {on: tokenmill.load(options.model, precision=options.precision, speculate=on) for on in (False, True)}
        for model in models.values():
            model.generate("Warm up", max_tokens=100, ignore_eos=True)
        for prompt in (prompt for prompts in PROMPTS.values() for prompt in prompts):
            replies = []
            for on, model in models.items():
                start = time.perf_counter()
                replies.append(model.chat(prompt, max_tokens=160, temperature=options.temperature, seed=0).tokens)
                seconds.setdefault((prompt, on), []).append(time.perf_counter() - start)
            if replies[0] != replies[1]:
                raise SystemExit(f"speculation changed the reply to {prompt!r}")
        for model in models.values():
            model.close()
    for kind, prompts in PROMPTS.items():
        plain, drafted = ([statistics.median(seconds[prompt, on]) for prompt in prompts] for on in (False, True))
        each = " ".join(f"{before / after:.2f}" for before, after in zip(plain, drafted, strict=True))
        print(f"{kind}: {sum(plain) / sum(drafted):.2f}x in all; by prompt {each}")


if __name__ == "__main__":
    main()
