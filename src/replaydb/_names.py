"""What other libraries call the parts of a step. Letter case never matters."""

from replaydb.schema import Path

# For each role, likeliest first. The first of each of the first four is a released name.
ROLE_NAMES = {
    "reward": ("reward", "rewards", "rew", "rews"),
    "terminated": (
        "terminated", "terminals", "terminations", "terminal", "is_terminal", "terminateds", "termination",
    ),
    "truncated": ("truncated", "timeouts", "truncations", "timeout", "truncateds", "truncation"),
    "done": ("done", "dones", "is_last", "episode_terminals"),
    "first": ("is_first", "episode_starts", "episode_start", "is_init"),
    "episode": ("episode_index", "eps_id"),
}  # fmt: skip
# Their meaning varies between libraries, so they are never guessed. Each has the role that it usually plays.
DOUBTFUL_NAMES = {
    "not_done": "continues", "not_dones": "continues", "masks": "continues",
    "discount": "discount", "discounts": "discount",
}  # fmt: skip

OBSERVATIONS = ("obs", "observations", "observation", "obses", "states", "state")
NEXT_OBSERVATIONS = ("obs_next", "new_obs", "obs2")  # Whatever the observation itself is called.
ACTIONS = ("action", "actions", "act", "acts")
INFOS = ("info", "infos")
ALL_AGENTS = "__all__"


def under_next(path: Path) -> Path | None:
    """`reward` for `next/reward`, whether that is nested or one key, and for `next.reward`."""
    first = path[0]
    if first.lower() == "next" and len(path) > 1:
        return path[1:]
    if first[:5].lower() in ("next/", "next.") and len(first) > 5:
        return (first[5:], *path[1:])
    return None


def without_next(path: Path) -> Path:
    return under_next(path) or path
