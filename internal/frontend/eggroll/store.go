package eggroll

import (
	"context"
	"errors"
	"net"
	"time"

	"google.golang.org/grpc/peer"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/api/keyrange"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/security/auth"
	eggrollpb "github.com/muster/muster/proto/eggroll"
	pb "github.com/muster/muster/proto/muster/v1"
)

// store is the DeepspeedRendezvousStore service.
type store struct {
	eggrollpb.UnimplementedDeepspeedRendezvousStoreServer
	backend backend.Backend
}

// do runs req in the map that prefix names.
func (s *store) do(ctx context.Context, prefix string, req *pb.Request) (*pb.Response, error) {
	req.Prefix = []byte(keyrange.Segment(prefix))
	return auth.Do(ctx, s.backend, req)
}

func (s *store) Set(ctx context.Context, req *eggrollpb.StoreSetRequest) (*eggrollpb.StoreSetResponse, error) {
	_, err := s.do(ctx, req.GetPrefix(), ops.Batch(ops.Put(req.GetKey(), req.GetValue(), 0)))
	return &eggrollpb.StoreSetResponse{}, toStatus(err)
}

func (s *store) Get(ctx context.Context, req *eggrollpb.StoreGetRequest) (*eggrollpb.StoreGetResponse, error) {
	kv, err := s.await(ctx, req.GetPrefix(), req.GetKey(), req.GetTimeout().AsDuration())
	return &eggrollpb.StoreGetResponse{Value: kv.GetValue(), IsTimeout: kv == nil}, toStatus(err)
}

func (s *store) Wait(ctx context.Context, req *eggrollpb.StoreWaitRequest) (*eggrollpb.StoreWaitResponse, error) {
	timeout := req.GetTimeout().AsDuration()
	kv, err := s.await(ctx, req.GetPrefix(), []byte(req.GetKey()), timeout)
	if err == nil && kv == nil {
		err = pb.Errorf(pb.Code_CODE_TIMEOUT, "the key %.256q was not set within %v", req.GetKey(), timeout)
	}
	return &eggrollpb.StoreWaitResponse{}, toStatus(err)
}

// await returns the key, or nil if it is still missing after timeout.
func (s *store) await(ctx context.Context, prefix string, key []byte, timeout time.Duration) (*pb.KeyValue, error) {
	if timeout > 0 {
		waitCtx, cancel := context.WithTimeout(ctx, timeout)
		defer cancel()
		resp, err := s.do(waitCtx, prefix, ops.Wait(&pb.Wait{
			Keys: [][]byte{key}, ReturnValues: true, Waiter: callerHost(ctx),
		}))
		if !errors.Is(err, context.DeadlineExceeded) {
			return ops.Awaited(resp), err
		}
	}
	// The timeout may have been spent on a leader election, so only a read can confirm that the key is missing.
	resp, err := s.do(ctx, prefix, ops.Batch(ops.Get(key)))
	return ops.Found(ops.First(resp)), err
}

func callerHost(ctx context.Context) string {
	if caller, ok := peer.FromContext(ctx); ok {
		host, _, _ := net.SplitHostPort(caller.Addr.String())
		return host
	}
	return ""
}

func (s *store) Add(ctx context.Context, req *eggrollpb.StoreAddRequest) (*eggrollpb.StoreAddResponse, error) {
	resp, err := s.do(ctx, req.GetPrefix(),
		ops.Batch(ops.Add(req.GetKey(), req.GetAmount(), pb.AddOp_ENCODING_BIG_ENDIAN)))
	return &eggrollpb.StoreAddResponse{Amount: ops.First(resp).GetSum()}, toStatus(err)
}

func (s *store) CompareAndSet(ctx context.Context,
	req *eggrollpb.StoreCompareAndSetRequest) (*eggrollpb.StoreCompareAndSetResponse, error) {
	key := []byte(req.GetKey())
	put := []*pb.Op{ops.Put(key, []byte(req.GetUpdate()), 0)}
	swap := &pb.Txn{Compares: []*pb.Compare{ops.ValueIs(key, []byte(req.GetExpect()))}, Success: put}
	if req.GetExpect() == "" {
		swap.Failure = []*pb.Op{ops.Nested(&pb.Txn{Compares: []*pb.Compare{ops.Absent(key)}, Success: put})}
	}
	resp, err := s.do(ctx, req.GetPrefix(), ops.Txn(swap))
	if err == nil && !resp.GetTxn().GetSucceeded() && !ops.First(resp).GetTxn().GetSucceeded() {
		err = pb.Errorf(pb.Code_CODE_CONFLICT,
			"the key %.256q does not hold the expected value, and was left as it is", key)
	}
	return &eggrollpb.StoreCompareAndSetResponse{}, toStatus(err)
}

func (s *store) NumKeys(ctx context.Context,
	req *eggrollpb.StoreNumKeysRequest) (*eggrollpb.StoreNumKeysResponse, error) {
	resp, err := s.do(ctx, req.GetPrefix(), ops.Batch(ops.Count()))
	return &eggrollpb.StoreNumKeysResponse{NumKeys: ops.First(resp).GetCount()}, toStatus(err)
}

func (s *store) DeleteKey(ctx context.Context,
	req *eggrollpb.StoreDeleteKeyRequest) (*eggrollpb.StoreDeleteKeyResponse, error) {
	resp, err := s.do(ctx, req.GetPrefix(), ops.Batch(ops.Delete([]byte(req.GetKey()))))
	return &eggrollpb.StoreDeleteKeyResponse{Success: ops.First(resp).GetCount() > 0}, toStatus(err)
}

func (s *store) destroy(ctx context.Context,
	req *eggrollpb.StoreDestroyRequest) (*eggrollpb.StoreDestroyResponse, error) {
	resp, err := s.do(ctx, req.GetPrefix(), ops.Batch(ops.DeleteBelow(nil)))
	return &eggrollpb.StoreDestroyResponse{Success: ops.First(resp).GetCount() > 0}, toStatus(err)
}
