"""Accuracy on word problems in GSM8K's form, paired with the unquantised model's."""

import json
import math
import re
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from vllm_hybrid_moe.calibrate.evaluation import Judge, reference_cache
from vllm_hybrid_moe.calibrate.generation import generate
from vllm_hybrid_moe.calibrate.model import StagedModel
from vllm_hybrid_moe.calibrate.source import unquantised
from vllm_hybrid_moe.calibrate.text_file import TextFile
from vllm_hybrid_moe.errors import HybridMoEError

INSTRUCTION = "Solve the problem in a few short steps. End with: The answer is <number>."
NEW_TOKENS = 256
MAX_BYTES = 2**26
NUMBER = re.compile(
    r"((?<![\w)])[-\u2212]\$?)?((?:\d+(?:,\d{3})*(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d+)?)"
    # "$18/2 weeks" is no fraction.
    r"(?:/([1-9]\d*+)(?! ?\w))?"
)
_SPACE, _VULGAR = "[ \u00a0\u2009\u202f]", "[\u00bc-\u00be\u2150-\u215e]"
_GROUPING_SPACE = re.compile(rf"(?<=\d){_SPACE}(?=\d{{3}}\b)")
# All that may be one number, such as "2 1/2" or "1.250,5". NUMBER reads only a plain one rightly.
_NUMERAL = re.compile(
    rf"(?:(?<![\w.])\.)?\d(?:(?:[,./]|[eE][-+]?|{_GROUPING_SPACE.pattern}|{_SPACE}+(?=\d+/))?\d)*"
    rf"(?:{_SPACE}*{_VULGAR})?"
)
_PLAIN = re.compile(
    rf"(?:[1-9]\d{{0,2}}(?:,\d{{3}})+|\d*(?:{_SPACE}\d{{3}}(?!/))*)(?:\.\d+)?"
    r"(?:[eE][-+]?\d+)?(?:/[1-9]\d*)?"
)


class Problem(NamedTuple):
    question: str
    answer: float


def _numbers(text: str) -> list[float]:
    return [
        float(size.replace(",", "")) / float(divisor or 1) * (-1 if minus else 1)
        for minus, size, divisor in NUMBER.findall(text)
    ]


def final_number(text: str) -> float | None:
    """The first number after the last announcement of an answer, or else the last number."""
    *working, ending = re.split(r"(?i)answer is|####", text)
    numbers = (_numbers(ending)[:1] if working else []) or _numbers(text)[-1:]
    return numbers[0] if numbers else None


def _right_answer(answer: Any) -> float | None:
    """None unless it is plain which number is meant."""
    _, marked, written = str(answer).rpartition("####")
    # An infinity in an unclear numeral's place is refused, but only if it is the answer.
    ending = _NUMERAL.sub(lambda n: n[0] if _PLAIN.fullmatch(n[0]) else "9e999 ", written)
    joined = _GROUPING_SPACE.sub("", ending)
    numbers = _numbers(joined)
    if marked or not re.search(r"[^\W\d]|=", written):
        number = numbers[0] if len(numbers) == 1 else None
    else:
        # Among words, "5 100" may be one number or two, and "3/4 cup" a fraction or a rate.
        readings = {
            final_number(ending),
            final_number(re.sub(r"(\d/\d+) ?[^\W\d]+", r"\1", joined)),
        }
        number = readings.pop() if len(readings) == 1 else None
    return number if number is not None and math.isfinite(number) else None


def read_problems(path: Path) -> list[Problem]:
    if not (file := TextFile(path, MAX_BYTES)).is_whole:
        raise HybridMoEError(f"{path} has more than {MAX_BYTES >> 20} MiB. Give fewer problems.")
    problems = []
    for place, record in file.records(file.lines):
        match record:
            case {"question": str(question), "answer": str() | int() | float() as answer} if (
                number := _right_answer(answer)
            ) is not None:
                problems.append(Problem(question.encode(errors="replace").decode(), number))
            case _:
                raise HybridMoEError(
                    f'{place.capitalize()} of {path} needs a "question", and an "answer" ending in '
                    "one number, such as 1250 or -0.75."
                )
    if len(problems) < 2:
        raise HybridMoEError(f"{path} has one problem. An interval needs at least two.")
    return problems


def _prompt(model: StagedModel, problem: Problem) -> list[int]:
    if not model.tokenizer.chat_template:
        return model.tokenizer.encode(f"{INSTRUCTION}\nProblem: {problem.question}\nSolution:")
    chat = [
        {"role": "system", "content": INSTRUCTION},
        {"role": "user", "content": problem.question},
    ]
    return model.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)


def _solve(model: StagedModel, prompts: list[list[int]], title: str) -> list[float]:
    """NaN where there is no number."""
    numbers = [math.nan] * len(prompts)
    answers = generate(model.model, prompts, NEW_TOKENS, model.stop_tokens, model.device)
    for index, tokens in tqdm(answers, title, len(prompts), unit="problem"):
        number = final_number(model.tokenizer.decode(tokens, skip_special_tokens=True))
        numbers[index] = math.nan if number is None else number
    return numbers


def paired_accuracy(right: list[bool], reference_right: list[bool]) -> dict[str, Any]:
    differences = [ours - theirs for ours, theirs in zip(right, reference_right, strict=True)]
    mean, margin = fmean(differences), 1.96 * stdev(differences) / math.sqrt(len(differences))
    return {
        "accuracy": fmean(right),
        "reference_accuracy": fmean(reference_right),
        "accuracy_difference": mean,
        "accuracy_interval": [mean - margin, mean + margin],
    }


def evaluate_problems(judge: Judge, problems: list[Problem]) -> dict[str, Any]:
    model, source = judge.model, judge.source()
    prompts = [_prompt(model, problem) for problem in problems]
    question = json.dumps([NEW_TOKENS, NUMBER.pattern, prompts]).encode()
    cache, step = reference_cache(source, question)
    if not cache.has(step):
        with model.using(unquantised(source)):
            numbers = _solve(model, prompts, "Reference")
        cache.save(step, numbers=torch.tensor(numbers, dtype=torch.float64))

    def marked(numbers: list[float]) -> list[bool]:
        return [given == problem.answer for given, problem in zip(numbers, problems, strict=True)]

    reference = cache.load(step)["numbers"].tolist()
    return paired_accuracy(marked(_solve(model, prompts, "Solving")), marked(reference))
