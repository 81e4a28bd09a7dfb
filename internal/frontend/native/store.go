package native

import (
	"context"

	"google.golang.org/grpc"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/api/grpcerr"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/security/auth"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/proto/muster/v1/musterrpc"
)

// RegisterStore serves StoreService from b.
func RegisterStore(registrar grpc.ServiceRegistrar, b backend.Backend) {
	musterrpc.RegisterStoreServiceServer(registrar, &storeService{backend: b})
}

// storeService leans on the getters of a nil response: a handler builds its
// reply whether or not there was an error, and gRPC drops it if there was.
type storeService struct {
	musterrpc.UnimplementedStoreServiceServer
	backend backend.Backend
}

func (s *storeService) Do(ctx context.Context, req *pb.Request) (*pb.Response, error) {
	resp, err := auth.Do(ctx, s.backend, req)
	if err != nil {
		return nil, grpcerr.ToStatus(err)
	}
	return resp, nil
}

func (s *storeService) below(ctx context.Context, prefix []byte, req *pb.Request) (*pb.Response, error) {
	req.Prefix = prefix
	return s.Do(ctx, req)
}

func (s *storeService) Set(ctx context.Context, req *pb.SetRequest) (*pb.SetResponse, error) {
	resp, err := s.below(ctx, req.GetPrefix(), ops.Batch(ops.Put(req.GetKey(), req.GetValue(), req.GetLease())))
	return &pb.SetResponse{Revision: resp.GetRevision()}, err
}

func (s *storeService) MultiSet(ctx context.Context, req *pb.MultiSetRequest) (*pb.SetResponse, error) {
	puts := make([]*pb.Op, len(req.GetEntries()))
	for i, entry := range req.GetEntries() {
		puts[i] = ops.Put(entry.GetKey(), entry.GetValue(), req.GetLease())
	}
	resp, err := s.below(ctx, req.GetPrefix(), ops.Batch(puts...))
	return &pb.SetResponse{Revision: resp.GetRevision()}, err
}

func (s *storeService) Get(ctx context.Context, req *pb.GetRequest) (*pb.GetResponse, error) {
	if req.GetWait() {
		resp, err := s.below(ctx, req.GetPrefix(), ops.Wait(&pb.Wait{Keys: [][]byte{req.GetKey()}, ReturnValues: true}))
		return &pb.GetResponse{Revision: resp.GetRevision(), Kv: ops.Awaited(resp)}, err
	}
	resp, err := s.below(ctx, req.GetPrefix(), ops.Batch(ops.Get(req.GetKey())))
	kv := ops.Found(ops.First(resp))
	if err == nil && kv == nil {
		err = grpcerr.ToStatus(ops.NotFound(req.GetKey()))
	}
	return &pb.GetResponse{Revision: resp.GetRevision(), Kv: kv}, err
}

func (s *storeService) MultiGet(ctx context.Context, req *pb.MultiGetRequest) (*pb.MultiGetResponse, error) {
	gets := make([]*pb.Op, len(req.GetKeys()))
	for i, key := range req.GetKeys() {
		gets[i] = ops.Get(key)
	}
	resp, err := s.below(ctx, req.GetPrefix(), ops.Batch(gets...))
	kvs := make([]*pb.KeyValue, len(resp.GetTxn().GetResults()))
	for i, result := range resp.GetTxn().GetResults() {
		if kvs[i] = ops.Found(result); kvs[i] == nil {
			kvs[i] = &pb.KeyValue{Key: req.GetKeys()[i]}
		}
	}
	return &pb.MultiGetResponse{Revision: resp.GetRevision(), Kvs: kvs}, err
}

func (s *storeService) Add(ctx context.Context, req *pb.AddRequest) (*pb.AddResponse, error) {
	resp, err := s.below(ctx, req.GetPrefix(),
		ops.Batch(ops.Add(req.GetKey(), req.GetDelta(), pb.AddOp_ENCODING_DECIMAL)))
	return &pb.AddResponse{Revision: resp.GetRevision(), Sum: ops.First(resp).GetSum()}, err
}

func (s *storeService) Append(ctx context.Context, req *pb.AppendRequest) (*pb.AppendResponse, error) {
	resp, err := s.below(ctx, req.GetPrefix(), ops.Batch(ops.Append(req.GetKey(), req.GetValue())))
	return &pb.AppendResponse{Revision: resp.GetRevision(), Length: ops.First(resp).GetCount()}, err
}

func (s *storeService) CompareAndSet(
	ctx context.Context, req *pb.CompareAndSetRequest,
) (*pb.CompareAndSetResponse, error) {
	expect := ops.Absent(req.GetKey())
	if _, byValue := req.GetCondition().(*pb.CompareAndSetRequest_Expected); byValue {
		expect = ops.ValueIs(req.GetKey(), req.GetExpected())
	} else if !req.GetAbsent() {
		return nil, invalidStatus("the request has no condition: give the expected value, or set absent to true")
	}
	resp, err := s.below(ctx, req.GetPrefix(), ops.CompareAndSet(expect, req.GetValue(), req.GetLease()))
	current, swapped := ops.Swapped(resp, req.GetValue())
	return &pb.CompareAndSetResponse{Revision: resp.GetRevision(), Swapped: swapped, Current: current}, err
}

func (s *storeService) Wait(ctx context.Context, req *pb.WaitRequest) (*pb.WaitResponse, error) {
	resp, err := s.below(ctx, req.GetPrefix(), ops.Wait(&pb.Wait{Keys: req.GetKeys()}))
	return &pb.WaitResponse{Revision: resp.GetRevision()}, err
}

func (s *storeService) NumKeys(ctx context.Context, req *pb.NumKeysRequest) (*pb.NumKeysResponse, error) {
	resp, err := s.below(ctx, req.GetPrefix(), ops.Batch(ops.Count()))
	return &pb.NumKeysResponse{Revision: resp.GetRevision(), Count: ops.First(resp).GetCount()}, err
}

func (s *storeService) Delete(ctx context.Context, req *pb.DeleteRequest) (*pb.DeleteResponse, error) {
	resp, err := s.below(ctx, req.GetPrefix(), ops.Batch(ops.Delete(req.GetKey())))
	return &pb.DeleteResponse{Revision: resp.GetRevision(), Deleted: ops.First(resp).GetCount()}, err
}

func (s *storeService) DeletePrefix(ctx context.Context, req *pb.DeletePrefixRequest) (*pb.DeleteResponse, error) {
	if len(req.GetPrefix()) == 0 {
		return nil, invalidStatus("the prefix is empty; to delete every key in the store, use Txn")
	}
	resp, err := s.below(ctx, req.GetPrefix(), ops.Batch(ops.DeleteBelow(nil)))
	return &pb.DeleteResponse{Revision: resp.GetRevision(), Deleted: ops.First(resp).GetCount()}, err
}

func (s *storeService) List(ctx context.Context, req *pb.ListRequest) (*pb.ListResponse, error) {
	page := ops.Page{
		From: req.GetFromKey(), Size: req.GetPageSize(), Revision: req.GetRevision(), KeysOnly: req.GetKeysOnly(),
	}
	resp, err := s.below(ctx, req.GetPrefix(), page.Request())
	next := page.Next(resp)
	return &pb.ListResponse{Revision: next.Revision, Kvs: ops.First(resp).GetKvs(), NextKey: next.From}, err
}

func (s *storeService) Txn(ctx context.Context, req *pb.TxnRequest) (*pb.TxnResponse, error) {
	if req.GetTxn() == nil {
		return nil, invalidStatus("the request has no txn")
	}
	resp, err := s.below(ctx, req.GetPrefix(), ops.Txn(req.GetTxn()))
	return &pb.TxnResponse{Revision: resp.GetRevision(), Result: resp.GetTxn()}, err
}

func (s *storeService) Grant(ctx context.Context, req *pb.LeaseGrant) (*pb.Lease, error) {
	resp, err := s.Do(ctx, ops.Grant(req))
	return resp.GetLease(), err
}

func (s *storeService) Renew(ctx context.Context, req *pb.LeaseRenew) (*pb.Lease, error) {
	resp, err := s.Do(ctx, ops.Renew(req.GetId()))
	return resp.GetLease(), err
}

func (s *storeService) Revoke(ctx context.Context, req *pb.LeaseRevoke) (*pb.Response, error) {
	return s.Do(ctx, ops.Revoke(req.GetId()))
}

func (s *storeService) Status(ctx context.Context, req *pb.GetStatus) (*pb.Status, error) {
	resp, err := s.Do(ctx, ops.Status(req))
	return resp.GetStatus(), err
}

func invalidStatus(message string) error {
	return grpcerr.ToStatus(&pb.Error{Code: pb.Code_CODE_INVALID, Message: message})
}
