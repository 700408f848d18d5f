"""Python loops over positions are rolled, so that a saved model takes any length."""

import pytest
import torch
from capture.reference import assert_close, lively
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence

import bigru_rt

C, H = 4, 6
CPU = {"device": "cpu", "threads": 1}
torch.manual_seed(0)
NET = lively(
    nn.ModuleDict(
        {
            "into": nn.Linear(C, 2 * H),
            "back": nn.Linear(H, 2 * H),
            "mix": nn.Linear(C + H, H),
            "tag": nn.Linear(C, 3),
            "out": nn.Linear(H, C),
            "move": nn.Embedding(3, 3),
            "gru": nn.GRUCell(C, H),
            "above": nn.GRUCell(H, H),
            "lstm": nn.LSTMCell(C, H),
        }
    )
)


def signal(length):
    return torch.randn(1, length, C, generator=torch.Generator().manual_seed(length))


def own_cell(item, state):
    gate, fresh = F.layer_norm(NET.into(item) + NET.back(state), [2 * H]).chunk(2, 1)
    return gate.sigmoid() * state + (1 - gate.sigmoid()) * fresh.tanh()


def into_a_list(x):
    state, states = x.new_zeros(len(x), H), []
    for item in x.unbind(1):
        states.append(state := own_cell(item, state))
    return torch.stack(states, 1), state


def backwards_into_a_buffer(x):
    state, states = NET.mix.bias[None].tanh(), x.new_zeros(1, x.size(1), H)
    for t in range(x.size(1) - 1, -1, -1):
        states[:, t] = state = own_cell(x[:, t], state)
    return states


def through_the_buffer(x):
    states = x.new_zeros(x.size(1) + 1, 1, H)
    for t in range(x.size(1)):
        states[t + 1] = own_cell(x[:, t], states[t])
    return states.transpose(0, 1)


def only_the_last_state(x):
    low = high = x.new_zeros(1, H)
    for item in x.transpose(0, 1):
        low = own_cell(item, low)
        high = NET.above(low, high)
    return NET.out(high)


def layer_by_layer(x):
    items = list(x.transpose(0, 1))
    for cell in (NET.gru, NET.above, NET.above):
        state, made = None, []
        for item in items:
            made.append(state := cell(item, state))
        items = made
    return sum(items) / len(items)


def with_its_first_state(x):
    states = [x.new_ones(1, H)]
    for t in range(x.size(1)):
        states.append(NET.mix(torch.cat([x[:, t], states[-1]], 1)).tanh())
    return torch.stack(states, 1)


def first_turn_differs(x):
    for t in range(x.size(1)):
        item = NET.tag(x[:, t])[:, None]
        made = item * 2 if t == 0 else made[:, -1:] * 0.5 + item  # noqa: F821
    return made


def masked_by_the_counter(x):
    count, state, states = (x[..., 0] > 0).sum(1, keepdim=True), (x.new_zeros(1, H),) * 2, []
    for t in range(x.size(1)):
        alive = (t < count).float()
        state = tuple(alive * new + (1 - alive) * old for new, old in zip(NET.lstm(x[:, t], state), state))
        assert not state[0].isnan().any()
        states.append(state[0] + t / x.size(1))
    return torch.stack(states, 1)


def attending_to_all(x):
    state, looks = x.new_zeros(1, H), []
    for _ in range(len(x[0])):
        looks.append((x @ NET.out(state)[0]).softmax(1))
        state = NET.gru(looks[-1] @ x[0], state)
    return torch.stack(looks, 1), state


def forward_algorithm(x):
    local = NET.tag(x)[0]
    total = local[0]
    for t in range(1, len(local)):
        total = (total[:, None] + NET.move.weight + local[t]).logsumexp(0)
    return total.logsumexp(0)[None]


def viterbi(x):
    local = NET.tag(x)[0]
    total, origins = local[0], []
    for here in local[1:]:
        total, origin = (total[:, None] + NET.move.weight + here).max(0)
        origins.append(origin)
    path = [total.argmax().item()]
    for origin in reversed(origins):
        path.append(origin[path[-1]].item())
    return torch.tensor([path[::-1]])


def viterbi_in_tables(x):
    local = NET.tag(x)[0]
    totals, origins = torch.zeros_like(local), torch.zeros_like(local, dtype=torch.long)
    totals[0] = local[0]
    for t in range(1, len(local)):
        best, origins[t] = (totals[t - 1][:, None] + NET.move.weight).max(0)
        totals[t] = best + local[t]
    path = torch.zeros(len(local), dtype=torch.long)
    path[-1] = tag = totals[-1].argmax()
    for t in range(len(local) - 1, 0, -1):
        path[t - 1] = tag = origins[t, tag]
    return path[None]


def over_a_trimmed_tensor(x):
    state = x.new_zeros(1, H)
    for item in x[:, : (x[..., 0] > -1).sum() + (x[0, 0, 0] <= -1)].unbind(1):
        state = own_cell(item, state)
    return state


def over_a_packed_sequence(x):
    packed, state, done = pack_padded_sequence(x, [(x.size(1) + 1) // 2], True), x.new_zeros(1, H), 0
    for alive in packed.batch_sizes:
        state = own_cell(packed.data[done : done + alive], state)
        done = done + alive
    return state


def windows(x):
    padded = F.pad(x, (0, 0, 2, 0))
    return torch.cat([padded[:, t : t + 3].amax(1, True).repeat(1, 2, 1) for t in range(x.size(1))], 1)


ROLLED = [
    into_a_list,
    backwards_into_a_buffer,
    through_the_buffer,
    only_the_last_state,
    layer_by_layer,
    with_its_first_state,
    first_turn_differs,
    masked_by_the_counter,
    attending_to_all,
    forward_algorithm,
    viterbi,
    viterbi_in_tables,
    over_a_trimmed_tensor,
    over_a_packed_sequence,
    windows,
]


def assert_same(forward, model, *given):
    got, expected = forward(*given), model(*given)
    for a, b in zip(got, expected, strict=True) if isinstance(expected, tuple) else [(got, expected)]:
        assert_close(a, b)


@pytest.mark.parametrize("model", ROLLED)
def test_a_loop_is_rolled(model, tmp_path):
    bigru_rt.compile_forward(model, example=signal(9), strict=True, **CPU).save(tmp_path / "model.bigru")
    loaded = bigru_rt.load(tmp_path / "model.bigru", **CPU)
    for length in (1, 2, 4, 21, 200):
        assert_same(loaded, model, signal(length))


def until_quiet(state, energy):
    frame, made = state.new_zeros(1, C), []
    for _ in range(30):
        state = NET.gru(frame, state)
        made.append(frame := NET.out(state))
        energy = energy * 0.7 + frame.abs().mean() / 100
        if (energy < 0.1).all():
            break
    return torch.stack(made, 1), state


def until_a_gate_opens(x, energy):
    state, frames, looks = x.new_zeros(1, H), [], []
    while True:
        looks.append((x @ NET.out(state)[0]).softmax(1))
        state = NET.gru(looks[-1] @ x[0], state)
        frames += [NET.out(state)]
        energy = energy * 0.7
        if torch.sigmoid(0.1 - energy).item() > 0.5 or len(frames) == 40:
            return torch.stack(frames, 2), torch.stack(looks, 1)


def for_as_long_as_the_input_allows(x, energy):
    state = x[:, 0].repeat(1, 2)[:, :H]
    for _ in range(2 * x.size(1)):
        state, energy = NET.above(state, state), energy * 0.7
        if energy < 0.1:
            break
    return state


@pytest.mark.parametrize("model", [until_quiet, until_a_gate_opens, for_as_long_as_the_input_allows])
def test_a_loop_that_stops_on_a_value_is_rolled(model, tmp_path):
    def first(length):
        return torch.ones(1, H) if model is until_quiet else signal(length)

    example = first(9), torch.tensor([1.0])
    bigru_rt.compile_forward(model, example=example, strict=True, **CPU).save(tmp_path / "model.bigru")
    loaded = bigru_rt.load(tmp_path / "model.bigru", **CPU)
    for length, energy in (9, 0.1), (4, 5.0), (20, 900.0), (6, 1e9):
        assert_same(loaded, model, first(length), torch.tensor([energy]))


@pytest.mark.filterwarnings("ignore::bigru_rt.FallbackWarning")
def test_a_loop_that_ends_otherwise_at_its_bound():
    def model(energy):
        made = [energy]
        for _ in range(20):
            energy = energy * 0.7
            if energy < 0.1:
                break
            made.append(energy)
        return torch.stack(made, 1)

    forward = bigru_rt.compile_forward(model, example=torch.tensor([1.0]), **CPU)
    for energy in (0.1, 5.0, 1e9):
        assert_same(forward, model, torch.tensor([energy]))


def counted_in_python(x):
    total, count = 0, 0
    for item in x.unbind(1):
        total, count = total + item, count + 1
    return total / count


def every_other_turn(x):
    return torch.stack([x[:, t] * (t % 2) for t in range(x.size(1))], 1)


@pytest.mark.parametrize("model", [counted_in_python, every_other_turn])
def test_a_loop_that_cannot_be_rolled_is_named(model):
    with pytest.warns(bigru_rt.FallbackWarning, match=r"a Python loop over a length at test_time_loops.py"):
        forward = bigru_rt.compile_forward(model, example=signal(9), **CPU)
    assert_same(forward, model, signal(30))
