package etcd

import (
	"context"

	etcdpb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/api/request"
	pb "github.com/muster/muster/proto/muster/v1"
)

type kvService struct {
	etcdpb.UnimplementedKVServer
	*frontend
}

func (s *kvService) Range(ctx context.Context, r *etcdpb.RangeRequest) (*etcdpb.RangeResponse, error) {
	op, err := rangeOp(r)
	if err != nil {
		return nil, err
	}
	req := ops.Batch(op)
	req.Serializable = r.GetSerializable()
	resp, err := s.call(ctx, req)
	if err != nil {
		return nil, err
	}
	return rangeResponse(s.header(resp.GetRevision()), r, ops.First(resp)), nil
}

// RangeStream reads page by page, so that a large range is never held whole.
func (s *kvService) RangeStream(r *etcdpb.RangeRequest, stream etcdpb.KV_RangeStreamServer) error {
	op, err := rangeOp(r)
	if err != nil {
		return err
	}
	read := op.GetRange()
	switch {
	case read.GetSortBy() != pb.RangeOp_SORT_BY_KEY || read.GetDescending():
		return errStreamSorted
	case read.GetMinModRevision()|read.GetMaxModRevision()|read.GetMinCreateRevision()|read.GetMaxCreateRevision() != 0:
		return errStreamFiltered
	}
	send := func(part *etcdpb.RangeResponse) error {
		return stream.Send(&etcdpb.RangeStreamResponse{RangeResponse: part})
	}
	summary, err := s.scan(stream.Context(), read, r.GetSerializable(), func(page []*pb.KeyValue) error {
		for part := range partsOf(rangedKeyValues(r, page), rangePartBytes) {
			if err := send(&etcdpb.RangeResponse{Kvs: part}); err != nil {
				return err
			}
		}
		return nil
	})
	if err != nil {
		return err
	}
	return send(rangeResponse(s.header(summary.GetRevision()), r, summary))
}

func (s *kvService) Put(ctx context.Context, r *etcdpb.PutRequest) (*etcdpb.PutResponse, error) {
	op, err := putOp(r)
	if err != nil {
		return nil, err
	}
	resp, err := s.write(ctx, r, ops.Batch(op))
	if err != nil {
		return nil, err
	}
	return putResponse(s.header(resp.GetRevision()), ops.First(resp)), nil
}

func (s *kvService) DeleteRange(ctx context.Context,
	r *etcdpb.DeleteRangeRequest) (*etcdpb.DeleteRangeResponse, error) {
	op, err := deleteOp(r)
	if err != nil {
		return nil, err
	}
	resp, err := s.write(ctx, r, ops.Batch(op))
	if err != nil {
		return nil, err
	}
	return deleteResponse(s.header(resp.GetRevision()), ops.First(resp)), nil
}

func (s *kvService) Txn(ctx context.Context, r *etcdpb.TxnRequest) (*etcdpb.TxnResponse, error) {
	txn, err := nativeTxn(r, s.MaxTxnOps)
	if err != nil {
		return nil, err
	}
	if err := checkDuplicates(txn); err != nil {
		return nil, err
	}
	var resp *pb.Response
	if req := ops.Txn(txn); request.KindOf(req) == request.Write {
		resp, err = s.write(ctx, r, req)
	} else {
		req.Serializable = serializable(r)
		resp, err = s.call(ctx, req)
	}
	if err != nil {
		return nil, err
	}
	return txnResponse(s.header(resp.GetRevision()), r, resp.GetTxn()), nil
}

// Compact ignores "physical", because memory is released as soon as the compaction is applied.
func (s *kvService) Compact(ctx context.Context, r *etcdpb.CompactionRequest) (*etcdpb.CompactionResponse, error) {
	resp, err := s.call(ctx, &pb.Request{Body: &pb.Request_Compact{Compact: &pb.Compact{Revision: r.GetRevision()}}})
	if err != nil {
		return nil, err
	}
	return &etcdpb.CompactionResponse{Header: s.header(resp.GetRevision())}, nil
}
