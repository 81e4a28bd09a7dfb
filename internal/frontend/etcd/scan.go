package etcd

import (
	"context"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/muster/muster/internal/api/ops"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	// A page's limit is a number of keys, which is estimated from the size of the previous page.
	pageBytes     = 4 << 20
	firstPageKeys = 32
	maxPageKeys   = 16 << 10
	// rangePartBytes keeps RangeStream's messages below gRPC's default limit.
	rangePartBytes = 1 << 20
)

// scan visits a range in key order, page by page, all at one revision. It returns the result that a single read would
// give, without the keys.
func (f *frontend) scan(ctx context.Context, whole *pb.RangeOp, serializable bool,
	visit func([]*pb.KeyValue) error) (*pb.OpResult, error) {
	var summary *pb.OpResult
	read := proto.CloneOf(whole)
	pageKeys, seen := int64(firstPageKeys), int64(0)
	for {
		if read.Limit = pageKeys; whole.GetLimit() > 0 {
			read.Limit = min(pageKeys, whole.GetLimit()-seen)
		}
		req := ops.Batch(ops.Range(read))
		req.Serializable = serializable
		resp, err := f.call(ctx, req)
		if err != nil {
			return nil, err
		}
		page := ops.First(resp)
		if summary == nil {
			summary = &pb.OpResult{Revision: resp.GetRevision(), Count: page.GetCount()}
		}
		kvs := page.GetKvs()
		if err := visit(kvs); err != nil {
			return nil, err
		}
		if seen += int64(len(kvs)); !page.GetMore() || seen == whole.GetLimit() {
			summary.More = page.GetMore()
			return summary, nil
		}

		read = proto.CloneOf(whole)
		read.Key = slices.Concat(kvs[len(kvs)-1].GetKey(), []byte{0})
		if read.GetRevision() <= 0 {
			read.Revision = summary.GetRevision()
		}
		pageKeys = min(pageKeys*pageBytes/int64(page.SizeVT())+1, 4*pageKeys, maxPageKeys)
	}
}
