"""Users' views and samplers, in the forms that people write them."""

from dataclasses import dataclass

import numpy as np
import pytest

import replaydb as rdb


def filled(**options):
    buf = rdb.Buffer(None, seed=0, **options)
    buf.extend(obs=np.arange(40), reward=np.ones(40), done=np.arange(40) % 10 == 9)
    return buf


class Plus(rdb.View):
    def build(self, source, ids, rng):
        return {"obs": source.get(ids)["obs"] + 100}


def test_a_view_that_is_listed_twice_is_applied_twice():
    view = Plus()
    assert filled().get([1], view=[view, Plus(), view])["obs"].tolist() == [301]


def test_a_subclass_of_a_built_in_view_keeps_its_starts_and_adds_to_its_batch():
    class Summed(rdb.Window):
        def build(self, source, ids, rng):
            batch = super().build(source, ids, rng)
            return {**batch, "total": batch["obs"].sum(axis=1)}

    batch = filled().sample(200, view=Summed(9))
    assert set(batch.ids % 10) == {0, 1}
    assert (batch["total"] == 9 * batch.ids + 36).all()
    assert batch.mask.shape == (200, 9)


@pytest.mark.parametrize("kind", [rdb.Uniform, rdb.Recent, rdb.ByEpisode, rdb.Ranked, rdb.Queue, rdb.Mixture])
def test_a_built_in_sampler_refuses_a_subclass_whose_methods_it_would_ignore(kind):
    with pytest.raises(TypeError, match=r"derive it from rdb\.Sampler"):
        type("Mine", (kind,), {})


def test_a_sampler_may_be_a_dataclass_and_call_a_built_in_one():
    @dataclass(frozen=True)
    class Evenly(rdb.Sampler):
        beta: float
        scale: int

        def draw(self, rows, size, rng):
            positions, chance = rdb.Uniform().draw(rows, size, rng)
            return positions // self.scale, np.where(positions // self.scale == 13, 1, self.scale) * chance

    batch = filled().sample(500, sampler=Evenly(1, 3))
    assert set(batch.ids) == set(range(14))
    np.testing.assert_allclose(batch.weights, np.where(batch.ids == 13, 1, 1 / 3), rtol=1e-6)


def test_a_subclass_of_prioritized_keeps_priorities_and_its_own_draw():
    class Best(rdb.Prioritized):
        def draw(self, rows, size, rng):
            return np.full(size, rows.priorities(range(len(rows))).argmax()), 1

    buf = filled(sampler=Best())
    buf.update_priorities([7], [9])
    assert buf.sample(2).ids.tolist() == [7, 7]


def test_a_share_of_zero_still_makes_a_buffer_keep_priorities():
    assert filled(sampler=rdb.Mixture({rdb.Ranked(): 0, rdb.Uniform(): 1})).priorities([0]).tolist() == [1]


@pytest.mark.parametrize("agent", ["a", "agent_1"])
def test_offsets_go_by_stored_names_and_the_discount_by_the_agents_own_reward(agent):
    buf, step = rdb.Buffer(None), np.arange(9.0)
    agents = ("a", "agent_1")
    buf.extend(obs={a: {"pos": step, "img": step} for a in agents}, reward=dict.fromkeys(agents, step))
    view = rdb.Offsets({f"obs/{agent}": [0, 1], f"obs/{agent}/pos": [-2, -1, 0], f"reward/{agent}": [0, 1]})
    batch = buf.get([3, 7], view=[view, rdb.NStep(2, 0.5)], agent=agent)
    assert (batch["obs/pos"].tolist(), batch["obs/img"].tolist()) == (
        [[1, 2, 3], [5, 6, 7]],
        [[3, 4], [7, 8]],
    )
    assert batch.discount.tolist() == [[0.25, 0.25], [0.25, 0.5]]
    with pytest.raises(rdb.SchemaError, match="unknown field 'obs/pos'"):
        buf.get([3], view=rdb.Offsets({"obs/pos": [0]}), agent=agent)


def test_arguments_that_were_met_before_are_still_checked_and_followed():
    buf = rdb.Buffer(None, seed=0)
    buf.extend(x=np.arange(4), y=np.arange(4), partition=[0, 1, 0, 1])
    fields, mix = ["x"], {0: 1, 1: 0}
    for _ in range(2):
        assert set(buf.sample(8, partition=1).partitions) == {1}
        assert set(buf.sample(8, fields=fields, mix=mix).partitions) == {0}
    for options in ({"partition": True}, {"partition": 1.0}, {"fields": fields, "mix": {False: 1, True: 0}}):
        with pytest.raises(TypeError, match="partition"):
            buf.sample(8, **options)
    fields[0], mix[0], mix[1] = "y", 0, 1
    batch = buf.sample(8, fields=fields, mix=mix)
    assert (list(batch), set(batch.partitions)) == (["y"], {1})
    buf.clear()
    with pytest.raises(rdb.NotEnoughRows, match="partition 1 is empty"):
        buf.sample(8, partition=1)


def view_of(build):
    return type("Mine", (rdb.View,), {"build": staticmethod(build)})()


def test_rows_keep_their_goals_however_many_calls_read_them():
    buf, step = rdb.Buffer(None, seed=0), np.arange(31.0)[:, None]
    goals = [{"achieved_goal": own, "desired_goal": own * 0} for own in (step[:-1], step[1:])]
    buf.extend(obs=goals[0], next_obs=goals[1], reward=np.zeros(30))
    in_two = view_of(
        lambda source, ids, rng: {**source.get(ids, fields="reward"), **source.get(ids, fields="obs")}
    )
    batch = buf.sample(50, view=[rdb.Hindsight(lambda achieved, desired: desired[:, 0], ratio=1), in_two])
    assert batch["reward"].tolist() == batch["obs/desired_goal"][:, 0].tolist()
    assert len(set(batch["reward"])) > 5


def test_a_ragged_field_read_at_other_rows_is_still_padded():
    buf = rdb.Buffer(None, fields={"cloud": rdb.Field(shape=(None,))})
    buf.extend(cloud=[[1], [2, 2], [3, 3, 3]])
    later = view_of(lambda source, ids, rng: {"goal": source.get(ids + 1)["cloud"]})
    batch = buf.get([0, 1], view=later).padded()
    assert (batch["goal"].tolist(), batch.lengths["goal"].tolist()) == ([[2, 2, 0], [3, 3, 3]], [2, 3])


def test_a_batch_has_the_attributes_of_the_readings_that_it_is_made_of():
    def build(source, ids, rng):
        source.get(ids, view=rdb.NStep(9, 0))  # It is not used.
        return {**source.get(ids, fields="obs"), **source.get(ids, fields="reward", view=rdb.NStep(2, 0.5))}

    batch = filled().get([8], view=[rdb.Offsets({"obs": [2], "reward": [0, 1]}), view_of(build)])
    assert {name: mask.tolist() for name, mask in batch.masks.items()} == {
        "obs": [[False]],
        "reward": [[True, True]],
    }
    assert (batch["reward"].tolist(), batch.steps.tolist()) == ([[1.5, 1]], [[2, 1]])


def test_recent_draws_valid_starts_under_a_users_view():
    assert set(filled().sample(99, sampler=rdb.Recent(3), view=[rdb.Window(4), Plus()]).ids) == {34, 35, 36}
