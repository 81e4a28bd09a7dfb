"""Sum the squares of 1 to 1,000. Each worker adds its share to a variable on the parameter server."""

import os
import time

import tensorflow as tf


def main() -> None:
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    cluster, role, index = resolver.cluster_spec(), resolver.task_type, resolver.task_id
    workers = cluster.num_tasks("worker")
    # A worker needs only the parameter server, and so may leave before the others.
    config = tf.compat.v1.ConfigProto(device_filters=["/job:ps", f"/job:{role}/task:{index}"])
    server = tf.distribute.Server(cluster, role, index, config=config)
    if role == "ps":
        server.join()  # until the workers are done, and the job is stopped

    with tf.Graph().as_default(), tf.compat.v1.Session(server.target, config=config) as session:
        with tf.device("/job:ps/task:0"):
            state = tf.Variable([0, 0], dtype=tf.int64, name="sum_and_shares")
        share = tf.reduce_sum(tf.range(1 + index, 1001, workers, dtype=tf.int64) ** 2)
        if index == 0:
            session.run(state.initializer)
        initialized = tf.compat.v1.is_variable_initialized(state)
        while not session.run(initialized):
            time.sleep(0.1)
        session.run(state.assign_add([share, 1], use_locking=True))
        while session.run(state)[1] < workers:
            time.sleep(0.1)
        total = session.run(state)[0]

    print(f"worker {index} of {workers}: the sum is {total}")
    with tf.summary.create_file_writer(os.environ["MUSTER_TENSORBOARD_DIR"]).as_default():
        tf.summary.scalar("sum", total, step=0)


if __name__ == "__main__":
    main()
