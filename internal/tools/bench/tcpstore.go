package bench

import (
	"context"

	"github.com/muster/muster/internal/tools/testbed/torchclient"
)

// tcpConn is for one caller at a time. Its calls take no context: the run's ends the connection.
type tcpConn struct {
	client *torchclient.Client
	prefix string
	unbind func() bool
}

func dialTCPStore(ctx context.Context, endpoint, prefix string) (tcpConn, error) {
	client, err := torchclient.Dial(ctx, endpoint)
	if err != nil {
		return tcpConn{}, err
	}
	return tcpConn{client, prefix + "/", context.AfterFunc(ctx, func() { _ = client.Close() })}, nil
}

// put follows the write with a ping, since SET has no reply of its own.
func (c tcpConn) put(_ context.Context, key string, value []byte) error {
	if err := c.client.Set(c.prefix+key, value); err != nil {
		return err
	}
	return c.client.Ping()
}

func (c tcpConn) get(_ context.Context, key string) ([]byte, error) {
	return c.client.Peek(c.prefix + key)
}

func (c tcpConn) increment(_ context.Context, key string) (int64, error) {
	return c.client.Add(c.prefix+key, 1)
}

func (c tcpConn) expect(_ context.Context, key string) (func() error, error) {
	return func() error { return c.client.Wait(c.prefix + key) }, nil
}

func (c tcpConn) barrier(_ context.Context, name string, _, size int) (func() error, error) {
	return func() error { return c.client.Barrier(c.prefix+name, int64(size)) }, nil
}

// clear leaves the keys to go with their namespace: the protocol deletes only one at a time.
func (tcpConn) clear(context.Context) error { return nil }

func (c tcpConn) close() {
	c.unbind()
	_ = c.client.Close()
}
