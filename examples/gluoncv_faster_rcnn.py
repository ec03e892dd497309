"""Trains a small GluonCV Faster R-CNN for a few steps on made-up images, with 8 workers.

Needs `pip install mxnet gluoncv`, and downloads nothing. On stock it stops at NumPy's removed aliases.
"""

import mxnet as mx
import numpy as np
from gluoncv.data.batchify import FasterRCNNTrainBatchify
from gluoncv.data.transforms.presets.rcnn import FasterRCNNDefaultTrainTransform
from gluoncv.model_zoo import FasterRCNN
from mxnet import autograd, gluon

CLASSES = ["red", "green", "blue"]
SIZE = 96
BATCH = 2


class Squares(gluon.data.Dataset):
    """Each image holds one square, whose colour is its class."""

    def __len__(self):
        return 16

    def __getitem__(self, index):
        left, top, colour = 2 * index, 30 - 2 * index, index % len(CLASSES)
        image = np.zeros((SIZE, SIZE, 3), "uint8")
        image[top : top + 48, left : left + 48, colour] = 255
        box = np.array([[left, top, left + 48, top + 48, colour, 0]], "float32")
        return mx.nd.array(image, dtype="uint8"), box


def make_net():
    features = gluon.nn.HybridSequential()
    for _ in range(4):  # Four halvings make the stride of 16 that the model expects.
        features.add(gluon.nn.Conv2D(16, 3, strides=2, padding=1, activation="relu"))
    net = FasterRCNN(
        features,
        top_features=None,
        classes=CLASSES,
        roi_size=(3, 3),
        rpn_channel=16,
        scales=(2, 3),
        clip=4.14,
        rpn_train_post_nms=32,
        num_sample=16,
        max_num_gt=1,
        per_device_batch_size=BATCH,
    )
    net.initialize(mx.init.Xavier())
    return net


def loss_of(net, images, labels, rpn_classes, rpn_offsets, rpn_masks):
    outputs = net(images, labels[:, :, :4], labels[:, :, 4:5])
    scores, offsets, _, _, _, rpn_scores, rpn_boxes, _, classes, true_offsets, masks, _ = outputs
    parts = [
        gluon.loss.SigmoidBCELoss()(rpn_scores.squeeze(axis=-1), rpn_classes, rpn_classes >= 0),
        gluon.loss.HuberLoss()(rpn_boxes, rpn_offsets, rpn_masks),
        gluon.loss.SoftmaxCELoss()(scores, classes, classes.expand_dims(-1) >= 0),
        gluon.loss.HuberLoss()(offsets, true_offsets, masks),
    ]
    return mx.nd.add_n(*parts)


def main():
    np.random.seed(0)
    mx.random.seed(0)
    net = make_net()
    loader = gluon.data.DataLoader(
        Squares().transform(FasterRCNNDefaultTrainTransform(SIZE, SIZE, net)),
        BATCH,
        shuffle=True,
        batchify_fn=FasterRCNNTrainBatchify(net),
        num_workers=8,
    )
    trainer = gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 0.005})
    for epoch in range(1, 6):
        losses = []
        for images, labels, *rpn_targets in loader:
            with autograd.record():
                # Each target comes as one shard for each device.
                loss = loss_of(net, images, labels, *(shards[0] for shards in rpn_targets))
            loss.backward()
            trainer.step(BATCH)
            losses.append(loss.mean().asscalar())
        print(f"epoch {epoch}: loss {np.mean(losses):.3f}")


if __name__ == "__main__":
    main()
