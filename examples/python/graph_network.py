"""Finds the communities of a made-up social graph, from the labels of a tenth of its members.

The network is a graph convolution (Kipf and Welling, 2017) and then a layer of attention
(Veličković et al., 2018). A few members have thousands of links, and no message is stored for each.

    python graph_network.py [cpu | cuda]
"""

import sys

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, elu, leaky_relu, one_hot

from hotloop.torch import aggregate, segment_softmax

NODES, LINKS, COMMUNITIES, HEADS, WIDTH = 4000, 30_000, 5, 4, 16


class Network(nn.Module):  # type: ignore[misc, unused-ignore]
    def __init__(self, senders: Tensor, receivers: Tensor) -> None:
        super().__init__()
        self.senders, self.receivers = senders, receivers
        scale = receivers.bincount().rsqrt()
        self.weights = scale[senders] * scale[receivers]
        self.first = nn.Linear(COMMUNITIES, WIDTH)
        self.second = nn.Linear(WIDTH, HEADS * COMMUNITIES)
        self.attention = nn.Parameter(torch.randn(2, 1, HEADS, COMMUNITIES) / 4)

    def forward(self, x: Tensor) -> Tensor:
        senders, receivers = self.senders, self.receivers
        x = aggregate(self.first(x), receivers, NODES, source_ids=senders, weights=self.weights)
        x = self.second(elu(x)).view(NODES, HEADS, COMMUNITIES)
        as_sender, as_receiver = (x * self.attention).sum(-1)
        scores = leaky_relu(as_sender[senders] + as_receiver[receivers], 0.2)
        shares = segment_softmax(scores, receivers, NODES)
        return aggregate(x, receivers, NODES, source_ids=senders, weights=shares).mean(1)


def main(device: str = "cpu") -> None:
    torch.manual_seed(0)
    torch.set_default_device(device)
    labels = torch.arange(NODES) % COMMUNITIES
    # Four links in five stay within a community, and the first members of each are popular.
    starts, popular = torch.randint(NODES, (LINKS,)), (torch.rand(LINKS) ** 6 * NODES).long()
    within = popular - labels[popular] + labels[starts]
    pairs = torch.stack([starts, within.where(torch.rand(LINKS) < 0.8, popular)])
    network = Network(*torch.cat([pairs, pairs.flip(0), torch.arange(NODES).expand(2, -1)], 1))
    features = one_hot(labels) + 1.5 * torch.randn(NODES, COMMUNITIES)
    is_known = torch.rand(NODES) < 0.1

    optimizer = torch.optim.Adam(network.parameters(), lr=0.03)
    for _ in range(100):
        optimizer.zero_grad()
        cross_entropy(network(features)[is_known], labels[is_known]).backward()
        optimizer.step()

    alone, linked = (
        (each.argmax(1) == labels)[~is_known].float().mean()
        for each in (features, network(features))
    )
    print(f"Features alone place {alone:.0%} of them, and the network {linked:.0%}, on {device}.")
    if not linked > 2 * alone:
        sys.exit("The network did not learn.")


if __name__ == "__main__":
    main(*sys.argv[1:])
