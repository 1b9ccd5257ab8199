"""Checking the result of a layout, and telling the user what was assumed and what could not be checked."""

from mmreplay._schema.flags import END_FLAGS
from mmreplay.errors import FormatError
from mmreplay.formats._proposing.episodes import MOST_JUMPS
from mmreplay.formats._proposing.flags import doubted_flags
from mmreplay.formats._reading import names
from mmreplay.formats._reading.context import ImportContext
from mmreplay.formats._reading.observations import LEAP_FACTOR, are_leaps, hash_rows
from mmreplay.formats._reading.ordering import RowOrder
from mmreplay.formats._refusals import IdleOptionError, RefusalError, Remedy

_JUMPS_NOTE = "of {1} steps inside episodes, {0} have a next_obs that is not the following obs"
_MOST_LAYOUTS = 4  # The summary shows this many, if the parts of a source differ.


def check_order(order: RowOrder) -> None:
    """Record what the first pass has found out about one segment, once its layout is settled."""
    flat, layout, segment, context = order.flat, order.layout, order.segment, order.flat.context
    if len(context.layouts) < _MOST_LAYOUTS and all(layout != other for other, _ in context.layouts):
        context.layouts.append((layout, segment.where))
    context.mapping |= {theirs: ours for theirs, ours in layout.map.items() if theirs in context.mapping}
    for note, numbers in order.notes.items():
        context.add_counted_note(note, *numbers)
    context.used |= order.used
    if segment.holds == "group" or layout.second_axis == "steps":
        context.used.add("--episodes group")
    if context.is_export or layout.shuffled or not flat.count:
        return
    if not flat.columns.has("obs") and not flat.others.has("obs"):
        context.note("nothing is taken for obs; to name it: --map NAME=obs, or --map X,Y=obs for a vector")
    if "done" in order.flags and order.flags["done"].any() and order.flags.keys().isdisjoint(END_FLAGS):
        context.doubt("that done means terminated, and never a time limit")
    if segment.holds == "file" and not order.ends.any() and not order.flags:
        context.doubt("where episodes end: nothing marks that, so the steps are one unfinished episode")
        _count_repeats(order)
    if order.has_own_next_obs:
        _count_jumps(order)
    elif segment.holds:
        context.doubt("the order of the rows, and that obs comes before the action, without a next_obs")
    may_hide_leaps = layout.derive_next_obs or (segment.holds and not order.ends.any())
    if may_hide_leaps and not order.index.pairs and not order.is_reordered and order.index.moves is not None:
        note = f"in {{}} steps, obs moves over {LEAP_FACTOR} times as far as is usual; are those resets?"
        context.add_counted_note(note, are_leaps(order.index.moves[~order.ends[:-1]]).sum())


def _count_repeats(order: RowOrder) -> None:
    """Tell the user of rows that repeat a row of continuous values, since no flag can show padding here."""
    if order.index.obs_columns and not order.index.is_discrete:
        hashes = hash_rows(order.flat.columns.select(*names.CORE).values(), order.flat.count)[order.rows]
        note = "{} rows repeat the row before them exactly, and are stored as steps; are they padding?"
        order.flat.context.add_counted_note(note, (hashes[1:] == hashes[:-1]).sum())


def _count_jumps(order: RowOrder) -> None:
    context, (jumps, inner_steps) = order.flat.context, order.count_jumps()
    context.inner_jumps += jumps
    context.inner_steps += inner_steps
    is_unordered = order.is_loose and not order.given.envs and jumps > MOST_JUMPS * (inner_steps + 1)
    # The observations of such rows cannot tell whether a flag is inverted.
    for name, theirs, mask in doubted_flags(order) if is_unordered else ():
        if mask.mean() > 0.5:
            raise RefusalError(
                f"{theirs} in {order.segment.where} is set on most rows, and the rows are in no order",
                Remedy(f"If {theirs} is 1 - done", map={theirs: "not_done"}, shuffled=True),
                Remedy("If it does end episodes", map={theirs: name}, shuffled=True),
            )
    truncated = order.flags.get("truncations", order.is_last) & ~order.is_last
    if truncated.sum() > 2 and order.goes_on[truncated].all():
        context.add_counted_note(
            "after {} truncated steps, next_obs is the following episode's first obs; if the environment was "
            "reset there, the real one is lost",
            truncated.sum(),
        )


def judge_jumps(context: ImportContext) -> None:
    """After the first pass, say what becomes of the jumps that are left. Their steps are all stored."""
    jumps, inner_steps = context.inner_jumps, context.inner_steps
    outcome = "so those episodes are cut there; --envs 1 keeps them whole"
    if jumps and context.layout.envs:
        context.allows_jumps, outcome = True, "so the task allows jumps"
    elif jumps > MOST_JUMPS * (inner_steps + 1):
        if context.is_trial:
            raise FormatError("a layout under which most steps jump is no advice")
        outcome = (
            "and no other order fits, so no window or episode joins those. If the rows are a sample of "
            "transitions, pass --shuffled; if N environments take turns, --envs N; if they are in order, "
            "with observations that are normalised or noised, --envs 1; and if a name is wrong, --map"
        )
    context.add_counted_note(f"{_JUMPS_NOTE}, {outcome}", jumps, inner_steps)


def refuse_one_step_episodes(context: ImportContext, count: int, episodes: int) -> None:
    """Refuse a source in which nine episodes in ten have one step, unless the user has vouched for it."""
    given = context.layout
    is_told = given.shuffled or given.second_axis or given.envs or given.episodes or given.names_flags
    if count >= max(0.9 * episodes, 3) and not is_told and not context.is_export:
        flags = [theirs for theirs, ours in context.mapping.items() if ours in names.FLAGS][:1]
        raise RefusalError(
            f"{count} of the {episodes} episodes in {context.source.name} would have one step",
            Remedy("If those episodes are real", envs=1),
            *(Remedy(f"If {theirs} ends no episode", map={theirs: "mark"}) for theirs in flags),
        )


def refuse_idle_options(contexts: list[ImportContext], are_all_rows: bool) -> None:
    """Refuse the first option that has had no effect on any of the sources.

    Unless these `are_all_rows` of the task, an option that looks for some rows may find them elsewhere.
    """
    first, given = contexts[0], contexts[0].layout
    used = set().union(*(context.used for context in contexts))
    seen = set().union(*(context.seen_names for context in contexts))
    for theirs in sorted(given.map.keys() - seen):
        meant = sorted(path for path in seen if path.lower().rpartition("/")[2] == theirs.lower())
        raise IdleOptionError(
            f"--map names {theirs!r}, but {first.source.name} has {list(first.mapping)!s:.400}",
            *(Remedy(f"If you mean {path}", map={theirs: None, path: given.map[theirs]}) for path in meant),
            Remedy("Without that name", map={theirs: None}),
        )
    checked: tuple[str, ...] = (
        "key",
        "rows",
        "oldest",
        "second_axis",
        "last_obs",
        "derive_next_obs",
        "codec",
    )
    checked += ("relink", "padding") if are_all_rows else ()
    wanted = {"--" + name.replace("_", "-"): name for name in checked if name in given.stated()}
    wanted |= {
        f"--{name} {each}": name for name in ("text", "ragged", "bgr") for each in getattr(given, name)
    }
    ways = (
        way
        for way in given.episodes
        if way == "group" or (are_all_rows and (way == "jumps" or way.isdigit()))
    )
    wanted |= {f"--episodes {way}": "episodes" for way in ways}
    for option in sorted(wanted.keys() - used):
        cause = f"{option} has no effect on {first.source.name}, of the format {first.format}"
        raise IdleOptionError(cause, Remedy(f"Without {option}", **{wanted[option]: None}))
