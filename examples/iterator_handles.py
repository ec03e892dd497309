"""Feeds iterator handles, fetched once, to a MonitoredTrainingSession that recovers half way.

Stock TensorFlow raises NotFoundError. With safe_ml both streams go on from where they were.
"""

import socket

import tensorflow as tf

v1 = tf.compat.v1
v1.disable_eager_execution()


class Preemption(v1.train.SessionRunHook):
    """Stands in for a restarted parameter server, which makes the monitored session start anew."""

    sessions = 0
    due = False

    def after_create_session(self, session, coord):
        self.sessions += 1

    def before_run(self, run_context):
        if self.due:
            self.due = False
            raise tf.errors.AbortedError(None, None, "preempted")


with socket.socket() as probe:
    probe.bind(("127.0.0.1", 0))
    port = probe.getsockname()[1]
server = v1.train.Server({"worker": [f"127.0.0.1:{port}"]})

sources = [v1.data.make_initializable_iterator(v1.data.Dataset.range(n, n + 100)) for n in (0, 100)]
which = v1.placeholder(tf.string, [])
element = v1.data.Iterator.from_string_handle(which, tf.int64, tf.TensorShape([])).get_next()

preemption = Preemption()
training, validation = [], []
with v1.train.MonitoredTrainingSession(server.target, hooks=[preemption]) as session:
    session.run([source.initializer for source in sources])
    training_handle, validation_handle = session.run([source.string_handle() for source in sources])
    for step in range(6):
        preemption.due = step == 3
        training.append(int(session.run(element, {which: training_handle})))
        validation.append(int(session.run(element, {which: validation_handle})))

print(f"sessions: {preemption.sessions}, training: {training}, validation: {validation}")
