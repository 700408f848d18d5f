"""Recommendation, knowledge tracing and control."""

import math

import numpy as np
import torch
from torch import distributions, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from .common import Model, counts, padded_words, words


class SessionWithAttention(Model):
    """NARM: the state at each row's last click, and the best items that it has not seen."""

    def __init__(self):
        super().__init__()
        self.items, self.gru = nn.Embedding(200, 6, padding_idx=0), nn.GRU(6, 8, bias=False, batch_first=True)
        self.a, self.b, self.v, self.out = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 1), nn.Linear(16, 6)

    def inputs(self, rows, length):
        return padded_words(rows, length)

    def forward(self, clicks, lengths):
        states, _ = self.gru(self.items(clicks))
        last = states.gather(
            dim=1, index=(lengths - 1).view(-1, 1, 1).expand(-1, -1, states.shape[-1])
        ).squeeze(1)
        mask = (
            torch.where(clicks > 0, torch.tensor([1.0]), torch.tensor([0.0])).unsqueeze(2).expand_as(states)
        )
        weights = self.v(mask * torch.sigmoid(self.a(states) + self.b(last).unsqueeze(1).expand_as(states)))
        session = self.out(torch.cat([torch.sum(weights.expand_as(states) * states, 1), last], 1))
        scores = torch.matmul(session, self.items(torch.arange(200)).permute(1, 0))
        scores[:, 0] = -np.inf
        return torch.topk(scores.scatter(1, clicks, -np.inf), 10)


class EvolvingInterest(Model):
    """DIEN: a cell of its own walks over the batch sizes of a packed sequence."""

    def __init__(self):
        super().__init__()
        self.items, self.gru = nn.Embedding(30, 6), nn.GRU(6, 6, batch_first=True)
        self.into, self.back, self.match = nn.Linear(6, 18), nn.Linear(6, 18), nn.Linear(18, 1)

    def inputs(self, rows, length):
        return *padded_words(rows, length), words(rows, 1)

    def forward(self, history, lengths, candidate):
        def packed(x):
            return pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)

        interests = self.gru(packed(self.items(history)))[0]
        interests, _ = pad_packed_sequence(interests, batch_first=True, total_length=history.size(1))
        query = self.items(candidate).expand(-1, history.size(1), -1)
        scores = self.match(torch.cat([query, interests, query * interests], -1)).squeeze(-1)
        is_real = torch.arange(history.size(1)).repeat(len(history), 1) < lengths.view(-1, 1)
        scores = torch.where(is_real, scores, torch.ones_like(scores) * (-(2**32) + 1)).softmax(-1)
        (data, batch_sizes, *orders), weights = packed(interests), packed(scores).data
        state, outputs, begin = torch.zeros(int(batch_sizes[0]), 6), torch.zeros(data.size(0), 6), 0
        for count in batch_sizes:
            (a, b, c), state = self.into(data[begin : begin + count]).chunk(3, 1), state[0:count]
            x, y, z = self.back(state).chunk(3, 1)
            update = weights[begin : begin + count].view(-1, 1) * torch.sigmoid(b + y)
            state = (1.0 - update) * state + update * torch.tanh(c + torch.sigmoid(a + x) * z)
            outputs[begin : begin + count] = state
            begin += count
        states, _ = pad_packed_sequence(PackedSequence(outputs, batch_sizes, *orders), batch_first=True)
        return states[torch.arange(states.size(1)).repeat(len(history), 1) == (lengths.view(-1, 1) - 1)]


class LastStateByALoopOverRows(Model):
    def __init__(self):
        super().__init__()
        self.gru, self.out = nn.GRU(6, 8, 2, batch_first=True), nn.Linear(16, 3)

    def inputs(self, rows, length):
        return torch.randn(rows, length, 6), counts(rows, length)

    def forward(self, x, lengths):
        states, _ = self.gru(x, next(self.parameters()).data.new(2, x.size(0), 8).zero_())
        last = torch.stack([states[row, count - 1] for row, count in enumerate(lengths)])
        pooled = torch.cat([row[: int(count)].max(0, keepdim=True)[0] for row, count in zip(states, lengths)])
        return self.out(torch.cat([last, pooled], 1))


class KeyValueMemoryOfSkills(Model):
    """Knowledge tracing: each answer erases from and adds to a memory."""

    def __init__(self):
        super().__init__()
        self.questions, self.answers = nn.Embedding(30, 6), nn.Embedding(60, 6)
        self.keys, self.values = nn.Parameter(torch.randn(4, 6)), nn.Parameter(torch.randn(4, 6))
        self.erase, self.add, self.out = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 30)

    def inputs(self, rows, length):
        return words(rows, length), torch.randint(2, (rows, length))

    def forward(self, questions, right):
        answers = self.answers(questions + 30 * right)
        weights = torch.softmax(torch.matmul(self.questions(questions), self.keys.T), dim=-1)
        memories = [memory := self.values.unsqueeze(0).repeat(len(questions), 1, 1)]
        parts = self.erase(answers).sigmoid(), self.add(answers).tanh(), weights
        for erase, add, weight in zip(*(x.permute(1, 0, 2) for x in parts)):
            memory = (
                memory * (1 - weight.unsqueeze(-1) * erase.unsqueeze(1)) + weight[..., None] * add[:, None]
            )
            memories.append(memory)
        read = (weights.unsqueeze(-1) * torch.stack(memories, dim=1)[:, :-1]).sum(-2)
        return (self.out(read).sigmoid() * F.one_hot(questions.long(), 30)).sum(-1)


class PolicyThatResetsAtAnEnd(Model):
    """PPO over a rollout: time first, a state for each environment, and a sampled action."""

    def __init__(self):
        super().__init__()
        self.body, self.lstm, self.actor, self.critic = (
            nn.Linear(6, 8),
            nn.LSTM(8, 8),
            nn.Linear(8, 4),
            nn.Linear(8, 1),
        )

    def inputs(self, rows, length):
        ended = (torch.rand(length, rows) < 0.2).float()
        return torch.randn(length, rows, 6), ended, torch.randn(1, rows, 8), torch.randn(1, rows, 8)

    def forward(self, seen, ended, *state):
        outputs = []
        for x, end in zip(self.body(seen).relu(), ended):
            x, state = self.lstm(x.unsqueeze(0), tuple((1.0 - end).view(1, -1, 1) * part for part in state))
            outputs += [x]
        x = torch.cat(outputs)
        policy = distributions.Categorical(logits=self.actor(x))
        action = policy.sample()
        return action, policy.log_prob(action), policy.entropy(), self.critic(x), state


class SquashedGaussianActor(Model):
    lengths = (1,)

    def __init__(self):
        super().__init__()
        self.gru, self.mean, self.log_std = nn.GRU(6, 8), nn.Linear(8, 2), nn.Parameter(torch.zeros(2))

    def inputs(self, rows, length):
        return torch.randn(rows, 6), torch.randn(rows, 8), torch.ones(rows, 1)

    def forward(self, seen, memory, alive):
        if seen.size(0) != memory.size(0):
            raise NotImplementedError
        x, memory = self.gru(seen.unsqueeze(0), (memory * alive).unsqueeze(0))
        normal = distributions.Normal(self.mean(x.squeeze(0)), self.log_std.clamp(-20, 2).exp())
        policy = distributions.TransformedDistribution(normal, [distributions.TanhTransform(cache_size=1)])
        action = policy.rsample()
        return {"action": action, "logp": policy.log_prob(action).sum(-1), "memory": memory.squeeze(0)}


class WorldModel(Model):
    """Dreamer: a normalised cell, one-hot latents, and dicts of states."""

    def __init__(self):
        super().__init__()
        self.gates = nn.Sequential(nn.Linear(6 + 2 + 8, 24, bias=False), nn.LayerNorm(24, eps=1e-3))
        self.prior, self.posterior = nn.Linear(8, 6), nn.Linear(8 + 6, 6)

    def inputs(self, rows, length):
        return torch.randn(rows, length, 6), torch.randn(rows, length, 2)

    def latent(self, logits):
        mixed = 0.99 * logits.view(-1, 2, 3).softmax(-1) + 0.01 / 3
        return distributions.Independent(
            distributions.OneHotCategoricalStraightThrough(logits=mixed.log()), 1
        )

    def forward(self, seen, actions):
        state, states = {"h": seen.new_zeros(len(seen), 8), "z": seen.new_zeros(len(seen), 2, 3)}, []
        for t in range(seen.shape[1]):
            action = actions[:, t] * (1.0 / torch.clip(torch.abs(actions[:, t]), min=1.0))
            gates = self.gates(torch.cat([state["z"].flatten(1), action, state["h"]], -1))
            reset, new, update = torch.split(gates, [8] * 3, -1)
            update = torch.sigmoid(update - 1)
            h = update * torch.tanh(reset.sigmoid() * new) + (1 - update) * state["h"]
            posterior = self.latent(self.posterior(torch.cat([h, seen[:, t]], -1)))
            surprise = distributions.kl_divergence(posterior, self.latent(self.prior(h)))
            states.append(state := {"h": h, "z": posterior.rsample(), "surprise": surprise})
        return {name: torch.stack([each[name] for each in states], 1) for name in state}


class TuringMachine(Model):
    """Addressing by content and by shift, with a loop over the rows inside the loop over positions."""

    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.LSTMCell(10, 8), nn.Linear(8, 4 + 1 + 3 + 1 + 4)
        self.register_buffer("blank", torch.randn(7, 4))

    def forward(self, x):
        rows = x.size(0)
        self.memory = self.blank.clone().repeat(rows, 1, 1)
        read, state, outputs = x.new_zeros(rows, 4), None, torch.zeros(x.size(1), rows, 4)
        for t in range(x.size(1)):
            state = self.cell(torch.cat([x[:, t], read], 1), state)
            key, focus, shift, power, add = self.head(state[0]).split([4, 1, 3, 1, 4], 1)
            similar = F.cosine_similarity(self.memory + 1e-16, key.view(rows, 1, -1) + 1e-16, dim=-1)
            weights, shifted = F.softmax(F.softplus(focus) * similar, dim=1), torch.zeros(rows, 7)
            for row in range(rows):
                wrapped = torch.cat([weights[row, -1:], weights[row], weights[row, :1]])
                shifted[row] = F.conv1d(wrapped.view(1, 1, -1), shift[row].softmax(0).view(1, 1, -1)).view(-1)
            weights = F.normalize(shifted ** (1 + F.softplus(power)), p=1, dim=1)
            self.memory = self.memory + torch.matmul(weights.unsqueeze(-1), add.tanh().unsqueeze(1))
            outputs[t] = read = torch.matmul(weights.unsqueeze(1), self.memory).squeeze(1)
        return outputs.transpose(0, 1) / math.sqrt(4)


class PedestriansTogether(Model):
    """Social pooling: the people of a scene are one row, and any number of them may come."""

    takes_batches, lengths = False, (7, 1, 2, 19)

    def __init__(self):
        super().__init__()
        self.embed, self.pool, self.out = nn.Linear(2, 6), nn.Linear(10, 8), nn.Linear(8, 2)
        self.encoder, self.decoder = nn.LSTM(6, 8), nn.LSTM(6, 8)

    def inputs(self, rows, length):
        return (torch.randn(rows, length, 5, 2),)

    def forward(self, scene):
        tracks = scene[0].transpose(0, 1)
        people, place, steps = tracks.size(1), tracks[-1], []
        _, state = self.encoder(self.embed(tracks.reshape(-1, 2)).view(-1, people, 6))
        for _ in range(4):
            apart = place.repeat(people, 1) - place.unsqueeze(1).repeat(1, people, 1).view(-1, 2)
            pooled = self.pool(torch.cat([apart, state[0][0].repeat(people, 1)], 1)).view(people, people, -1)
            x, state = self.decoder(self.embed(place).view(1, people, 6), (pooled.max(1)[0][None], state[1]))
            steps.append(self.out(x.view(-1, 8)))
            place = place + steps[-1]
        return torch.cumsum(torch.stack(steps, dim=1), dim=1)[None]


class SeenOrUnseenItems(Model):
    def __init__(self):
        super().__init__()
        self.embed, self.gru = nn.Embedding(30, 8, padding_idx=0), nn.GRU(8, 8, batch_first=True)
        self.energy, self.out = nn.Linear(8, 1), nn.Linear(8, 30)

    def inputs(self, rows, length):
        return padded_words(rows, length)

    def forward(self, items, lengths):
        states, _ = self.gru(self.embed(items))
        last = states.gather(1, (lengths - 1).view(-1, 1, 1).expand(-1, -1, 8))
        energies = self.energy((states + last).tanh()).mT.masked_fill_(items[:, None] == 0, -1e9)
        one_hot = torch.FloatTensor(*items.size(), 30).fill_(0).scatter_(2, items[..., None], 1.0)
        is_seen = torch.bmm((items > 0).float()[:, None], one_hot).bool()
        return energies.softmax(-1) @ one_hot + self.out(last).masked_fill(is_seen, -torch.inf).softmax(-1)
