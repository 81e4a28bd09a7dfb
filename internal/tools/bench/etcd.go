package bench

import (
	"context"
	"fmt"
	"time"

	etcd "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	"github.com/muster/muster/internal/api/keyrange"
	"github.com/muster/muster/internal/security/certs"
	"github.com/muster/muster/internal/util/wake"
)

// refusalPause is the delay before retrying a write that the server has shed.
const refusalPause = 50 * time.Millisecond

// etcdConn stays with one member, as a client with one address does.
type etcdConn struct {
	run     *run
	channel *grpc.ClientConn
	kv      etcd.KVClient
}

func dialEtcd(endpoint string, r *run) (etcdConn, error) {
	options := certs.ClientOptions(r.Client.TLS)
	security := insecure.NewCredentials()
	address, secure, err := certs.ParseEndpoint(endpoint, options)
	if err != nil {
		return etcdConn{}, err
	}
	if secure {
		files, err := certs.NewClient(options)
		if err != nil {
			return etcdConn{}, err
		}
		security = credentials.NewTLS(files.Config())
	}
	channel, err := grpc.NewClient("passthrough:///"+address, grpc.WithTransportCredentials(security),
		grpc.WithNoProxy())
	return etcdConn{r, channel, etcd.NewKVClient(channel)}, err
}

func (c etcdConn) key(key string) []byte { return []byte(c.run.Prefix + "/" + key) }

// write repeats a put that was shed before it reached the log, which cannot count twice.
func (c etcdConn) write(ctx context.Context, put *etcd.PutRequest) (*etcd.PutResponse, error) {
	for {
		response, err := c.kv.Put(ctx, put)
		// etcd sends this text under more than one code.
		if err == nil || status.Convert(err).Message() != rpctypes.ErrorDesc(rpctypes.ErrGRPCRequestTooManyRequests) ||
			!wake.After(ctx, refusalPause) {
			return response, err
		}
		c.run.refused.Add(1)
	}
}

func (c etcdConn) put(ctx context.Context, key string, value []byte) error {
	_, err := c.write(ctx, &etcd.PutRequest{Key: c.key(key), Value: value})
	return err
}

func (c etcdConn) get(ctx context.Context, key string) ([]byte, error) {
	response, err := c.kv.Range(ctx, &etcd.RangeRequest{Key: c.key(key)})
	if len(response.GetKvs()) == 0 {
		return nil, err
	}
	return response.GetKvs()[0].GetValue(), nil
}

// increment counts with the key's version, the cheapest atomic counter that etcd has.
func (c etcdConn) increment(ctx context.Context, key string) (int64, error) {
	response, err := c.write(ctx, &etcd.PutRequest{Key: c.key(key), PrevKv: true})
	return response.GetPrevKv().GetVersion() + 1, err
}

func (c etcdConn) expect(ctx context.Context, key string) (wait func() error, err error) {
	ctx, cancel := context.WithCancel(ctx)
	stream, err := etcd.NewWatchClient(c.channel).Watch(ctx)
	if err == nil {
		create := &etcd.WatchRequest_CreateRequest{CreateRequest: &etcd.WatchCreateRequest{Key: c.key(key)}}
		_ = stream.Send(&etcd.WatchRequest{RequestUnion: create}) // Recv reports a failure
		_, err = stream.Recv()
	}
	if err != nil {
		cancel()
		return nil, err
	}
	return func() error {
		defer cancel()
		response, err := stream.Recv()
		if err == nil && len(response.GetEvents()) == 0 {
			err = fmt.Errorf("the watch ended without an event: %v", response)
		}
		return err
	}, nil
}

// barrier has each rank publish a key and count itself, and the last write the key that all watch.
func (c etcdConn) barrier(ctx context.Context, name string, rank, size int) (func() error, error) {
	wait, err := c.expect(ctx, name+"/open")
	return func() error {
		if err := c.put(ctx, fmt.Sprint(name, "/rank/", rank), c.run.value); err != nil {
			return err
		}
		count, err := c.increment(ctx, name+"/count")
		if err == nil && count == int64(size) {
			err = c.put(ctx, name+"/open", nil)
		}
		if err != nil {
			return err
		}
		return wait()
	}, err
}

func (c etcdConn) grant(ctx context.Context, ttl time.Duration) (int64, error) {
	response, err := etcd.NewLeaseClient(c.channel).LeaseGrant(ctx, &etcd.LeaseGrantRequest{TTL: int64(ttl.Seconds())})
	return response.GetID(), err
}

func (c etcdConn) renew(ctx context.Context, leases []int64) (alive []int64, err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := etcd.NewLeaseClient(c.channel).LeaseKeepAlive(ctx)
	if err != nil {
		return nil, err
	}
	go func() {
		for _, lease := range leases {
			_ = stream.Send(&etcd.LeaseKeepAliveRequest{ID: lease}) // Recv reports a failure
		}
	}()
	for range leases {
		response, err := stream.Recv()
		if err != nil {
			return nil, err
		}
		if response.GetTTL() > 0 {
			alive = append(alive, response.GetID())
		}
	}
	return alive, nil
}

func (c etcdConn) clear(ctx context.Context) error {
	_, err := c.kv.DeleteRange(ctx, &etcd.DeleteRangeRequest{Key: c.key(""), RangeEnd: keyrange.End(c.key(""))})
	return err
}

func (c etcdConn) close() { _ = c.channel.Close() }
