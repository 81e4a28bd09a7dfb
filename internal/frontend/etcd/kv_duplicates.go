package etcd

import (
	"maps"
	"slices"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/muster/muster/internal/api/keyrange"
	pb "github.com/muster/muster/proto/muster/v1"
)

// checkDuplicates rejects a transaction in which one path would put a key twice, or both put and delete it. The store
// could run it, but etcd would not.
//
// Like etcd, it misses two cases, and clients rely on the first: an end of "\0" is taken literally, so it covers
// nothing; and a put in one nested transaction is not checked against a delete in a later one.
func checkDuplicates(txn *pb.Txn) error {
	_, err := footprintOfTxn(txn)
	return err
}

// footprint is the set of keys that some ops may write.
type footprint struct {
	puts, deletes map[string]struct{}
	deletedRanges []keyrange.Range
}

func newFootprint() *footprint {
	return &footprint{puts: map[string]struct{}{}, deletes: map[string]struct{}{}}
}

// footprintOfTxn merges the two branches without checking them against each other, since only one of them runs.
func footprintOfTxn(txn *pb.Txn) (*footprint, error) {
	success, err := footprintOfBranch(txn.GetSuccess())
	if err != nil {
		return nil, err
	}
	failure, err := footprintOfBranch(txn.GetFailure())
	if err != nil {
		return nil, err
	}
	success.include(failure)
	return success, nil
}

func footprintOfBranch(branch []*pb.Op) (*footprint, error) {
	f := newFootprint()
	for _, op := range branch {
		if d := op.GetDelete(); len(d.GetEnd()) > 0 {
			f.deletedRanges = append(f.deletedRanges, keyrange.Range{
				Start: string(d.GetKey()), End: string(d.GetEnd()),
			})
		} else if d != nil {
			f.deletes[string(d.GetKey())] = struct{}{}
		}
	}
	for _, op := range branch {
		if op.GetTxn() == nil {
			continue
		}
		nested, err := footprintOfTxn(op.GetTxn())
		if err != nil {
			return nil, err
		}
		for key := range nested.puts {
			if f.covers(key) {
				return nil, rpctypes.ErrGRPCDuplicateKey
			}
		}
		f.include(nested)
	}
	for _, op := range branch {
		if op.GetPut() == nil {
			continue
		}
		key := string(op.GetPut().GetKey())
		if f.covers(key) {
			return nil, rpctypes.ErrGRPCDuplicateKey
		}
		f.puts[key] = struct{}{}
	}
	return f, nil
}

func (f *footprint) include(other *footprint) {
	maps.Copy(f.puts, other.puts)
	maps.Copy(f.deletes, other.deletes)
	f.deletedRanges = append(f.deletedRanges, other.deletedRanges...)
}

func (f *footprint) covers(key string) bool {
	_, put := f.puts[key]
	_, deleted := f.deletes[key]
	return put || deleted || slices.ContainsFunc(f.deletedRanges, func(r keyrange.Range) bool {
		return r.Contains(key)
	})
}
