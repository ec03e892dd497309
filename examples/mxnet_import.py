"""Imports MXNet beside a current NumPy, and fits a line."""

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon

mx.random.seed(0)
x = mx.nd.array(np.linspace(-1, 1, 32).reshape(-1, 1))
y = 3 * x + 1

net = gluon.nn.Dense(1)
net.initialize()
trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.5})
for _ in range(100):
    with autograd.record():
        loss = gluon.loss.L2Loss()(net(x), y)
    loss.backward()
    trainer.step(len(x))

slope, intercept = (each.data().asnumpy().item() for each in (net.weight, net.bias))
print(f"fitted y = {slope:.2f} x + {intercept:.2f}")
