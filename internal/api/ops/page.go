package ops

import (
	"slices"

	pb "github.com/muster/muster/proto/muster/v1"
)

// defaultPageSize is how many keys a page holds unless the caller says.
const defaultPageSize = 1000

// Page describes one page of the keys below a path.
type Page struct {
	Path     []byte
	From     []byte // the least key to return
	Size     int64  // defaultPageSize unless positive
	Revision int64  // the latest unless positive
	KeysOnly bool
}

// Request is the request that reads the page.
func (p Page) Request() *pb.Request {
	read := &pb.RangeOp{Limit: defaultPageSize, Revision: p.Revision, KeysOnly: p.KeysOnly}
	read.Key, read.End = Below(p.Path)
	if string(p.From) > string(read.Key) {
		read.Key = p.From
	}
	if p.Size > 0 {
		read.Limit = p.Size
	}
	return Batch(Range(read))
}

// Next returns the page after the one in resp, pinned to the same revision. Its
// From is empty if there is none.
func (p Page) Next(resp *pb.Response) Page {
	if p.Revision <= 0 {
		p.Revision = resp.GetRevision()
	}
	p.From = nil
	if kvs := First(resp).GetKvs(); First(resp).GetMore() {
		p.From = slices.Concat(kvs[len(kvs)-1].GetKey(), []byte{0})
	}
	return p
}
