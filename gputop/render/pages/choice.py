"""Which GPU: the selected job's options, plotted and ranked."""

from gputop.advisor.findings import Choice, Finding, choices
from gputop.advisor.gpu_choice.ranking import Option
from gputop.advisor.session.session import Session
from gputop.render.choice_plot import choice_plot
from gputop.render.choice_table import facts_of, footnote, ranked_table, spend_name, whose
from gputop.render.lines import Block, Line, beside, cut, labelled, rule, stack
from gputop.render.pages.page import SIDE_PANE_FROM, Page, host_page
from gputop.render.view import View

RULES = ("gpu-downgrade", "gpu-upgrade")
TABLE_WIDTH = 94  # beside the plot
MIN_PLOT_WIDTH, MIN_PLOT_ROWS, MAX_PLOT_ROWS = 50, 8, 60
MIN_TABLE_ROWS = 5
BRIEF_ROWS, FULL_ROWS = 2, 6  # for the selected option


def _is_about(finding: Finding, session: Session, view: View) -> bool:
    job, track = view.job_of(session), view.track_of(session)
    if job and finding.job:
        return finding.job == job.id
    return track is not None and track.index in finding.gpus


def choice_in_view(session: Session, view: View) -> tuple[Finding, Choice] | None:
    """Of the selected job; or, on a GPU that has none now, of the last that it had."""
    found = [entry for entry in choices(session.findings.all) if _is_about(entry[0], session, view)]
    return max(found, key=lambda entry: entry[0].seen_s, default=None)


def selected_option(choice: Choice, view: View) -> Option:
    chosen = (option for option in choice.ranking.options if option.label == view.option)
    return next(chosen, choice.pick or choice.ranking.stay)


def choice_page(session: Session, view: View, width: int, height: int) -> Page:
    found, track = choice_in_view(session, view), view.track_of(session)
    if track is None:
        return host_page(session, Block([[("Cards are compared once a job is on a GPU.", "dim")]]))
    subject: Line = [("Which GPU  ", "bold")]
    if found is None:
        return Page([*subject, (f"GPU {track.index}, {track.label}", "")], [track], _why_not(session, view, width))
    finding, choice = found
    job = session.job(finding.job)
    subject += [(whose(session, finding), ""), (f"  {job.root.command or ''}" if job else "", "dim")]
    tracks = [each for each in session.tracks if each.index in finding.gpus]
    return Page(subject, tracks, _body(choice, selected_option(choice, view), width, height))


def _why_not(session: Session, view: View, width: int) -> Block:
    own = (f.advice for f in session.findings.current if f.advice.rule in RULES and _is_about(f, session, view))
    if advice := next(own, None):
        reasons = [advice.title + ".", advice.action]
    elif muted := [name for name in RULES if name in session.config.mute]:
        reasons = [f"The config mutes {' and '.join(muted)}."]
    else:
        reasons = ["No job is at work on this GPU."]
    lines = [line for reason in reasons if reason for line in labelled([(" ", "")], reason, width)]
    about = "Cards are compared on a job's usual load, once that is stable." + " g goes to the next GPU." * (
        len(session.tracks) > 1
    )
    return stack([rule("Nothing to compare", width), *lines], labelled([(" ", "")], about, width, "dim"))


def _body(choice: Choice, selected: Option, width: int, height: int) -> Block:
    """Each part's height depends only on the terminal and the ranking, so that nothing jumps with the selection."""
    wanted = len(choice.ranking.options) + 2
    if width >= SIDE_PANE_FROM and height >= MIN_TABLE_ROWS + FULL_ROWS + 4:
        table_width = max(min(TABLE_WIDTH, width - MIN_PLOT_WIDTH - 11), width // 2)
        plot_width, note = width - table_width - 3, _note(choice, table_width)
        table = _table(choice, selected, table_width, min(wanted, height - FULL_ROWS - len(note) - 1)).add(note)
        side = stack(table, _details(choice, selected, table_width, FULL_ROWS))
        return beside(choice_plot(choice, selected, plot_width, min(height, MAX_PLOT_ROWS)), plot_width, side)
    roomy = height >= 2 * (MIN_PLOT_ROWS + FULL_ROWS)
    note = _note(choice, width) if roomy else []
    detail_rows = FULL_ROWS if roomy else BRIEF_ROWS if height >= MIN_TABLE_ROWS + BRIEF_ROWS else 0
    room = height - detail_rows - len(note)
    plot_rows = min(room - min(wanted, max(room * 4 // 9, MIN_TABLE_ROWS)), MAX_PLOT_ROWS)
    fits = plot_rows >= MIN_PLOT_ROWS and width >= MIN_PLOT_WIDTH
    body = choice_plot(choice, selected, width, plot_rows) if fits else Block()
    body.add(_table(choice, selected, width, room - len(body))).add(note)
    return body.add(_details(choice, selected, width, detail_rows))


def _note(choice: Choice, width: int) -> list[Line]:
    text = footnote(choice.ranking)
    return labelled([("  ", "")], text, width, "dim") if text else []


def _table(choice: Choice, selected: Option, width: int, height: int) -> Block:
    options, headings = choice.ranking.options, min(max(height - 1, 0), 2)
    rows, position = max(height - headings, 1), options.index(selected)
    top = max(min(position - rows // 2, len(options) - rows), 0)
    place = f"{position + 1} of {len(options)}"
    block = Block([rule(f"By {spend_name(choice.ranking)} to finish the same work", width, place)])
    block.add(ranked_table(choice, options[top : top + rows], width, selected))
    return block.window(2 - headings, min(height, len(block) - 2 + headings))


def _details(choice: Choice, selected: Option, width: int, height: int) -> list[Line]:
    """In brief, a line each for what the table does not say."""
    facts = facts_of(selected, choice)
    if height <= BRIEF_ROWS:
        minor = "Loses" if selected.is_safe else None  # the table names it
        facts = sorted(
            (fact for fact in facts if fact[0] != minor),
            key=lambda fact: ("Loses", "Why", "Do", "Price", "Note", "Holds", "Gain").index(fact[0]),
        )
        return [[(f"  {label:<6}", "dim"), (cut(text, width - 8), "")] for label, text in facts[:height]]
    lines = [line for label, text in facts for line in labelled([(f"  {label:<6}", "dim")], text, width)]
    return [rule(selected.label, width, selected.card.id), *lines][:height]
