"""Writing a report's files."""

from collections.abc import Sequence
from pathlib import Path

from ma2rl.errors import InputError
from ma2rl.policy.tensors import write_atomically
from ma2rl.study.report import markdown, marl_eval, page, spreadsheet
from ma2rl.study.report.contents import compose
from ma2rl.study.report.document import FIGURE_FOLDER, Picture
from ma2rl.study.report.results import Result
from ma2rl.study.report.transfer import make_transfers, read_thresholds
from ma2rl.study.report.trials import make_trials


def write_report(
    folder: Path, results: Sequence[Result], *, prefer_wins: bool, thresholds: Sequence[str]
) -> list[Path]:
    """Write the report's files into `folder`, and return their paths, figures aside."""
    trials = make_trials(results, prefer_wins=prefer_wins)
    transfers = make_transfers(trials, read_thresholds(thresholds, results))
    document = compose(folder.resolve().name, results, trials, transfers)
    texts = {
        folder / "report.html": page.render(document),
        folder / "report.md": markdown.render(document),
        folder / "results.csv": spreadsheet.render(results),
        folder / "marl_eval.json": marl_eval.render(trials),
    }
    files = {path: text.encode() for path, text in texts.items()}
    for block in (block for section in document.sections for block in section.blocks):
        if isinstance(block, Picture):
            files[folder / FIGURE_FOLDER / f"{block.name}.svg"] = block.svg
            files[folder / FIGURE_FOLDER / f"{block.name}.pdf"] = block.pdf
    for path, content in files.items():
        try:
            path.parent.mkdir(exist_ok=True)
            write_atomically(path, content)
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}.") from error
    return list(texts)
