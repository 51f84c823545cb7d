"""The tool of examples/calculator.yaml."""

from arithmetic import value_of


def calculator(expression: str) -> str:
    """Works out an arithmetic expression.

    Args:
        expression: Numbers, + - * / and brackets, such as (12 + 7) * 3.
    """
    return f"{float(value_of(expression)):.12g}"
