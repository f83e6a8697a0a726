"""What sampling and a JSON schema cost against greedy, at 128/128: python -m benchmarks.sampling"""

from benchmarks.support import runs

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["buyer", "seller", "agent"]},
        "note": {"type": "string"},
    },
    "required": ["name", "age", "role", "note"],
    "additionalProperties": False,
}
# Too many items to end within 128 tokens, so that every variant generates as many.
SCHEMA = {"type": "array", "items": PERSON, "minItems": 20}
VARIANTS: dict[str, runs.Row] = {
    "greedy": {},
    "temperature 0.7, top-p 0.9": {"temperature": 0.7, "top_p": 0.9},
    "JSON schema": {"structured_outputs": {"json": SCHEMA}},
}


def main() -> None:
    parser = runs.parser(__doc__)
    parser.add_argument("--rows", type=int, default=3072)
    arguments = parser.parse_args()
    with runs.llama_8b(arguments.tokenizer) as model:
        greedy = None
        for name, settings in VARIANTS.items():
            outcome = runs.run(model, runs.fixed_rows(arguments.rows, 128, 128, **settings))
            greedy = greedy or outcome.rate
            print(f"{name}: {outcome}: costs {1 - outcome.rate / greedy:.1%}")


if __name__ == "__main__":
    main()
