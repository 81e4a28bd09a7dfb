package checks

import (
	pb "github.com/muster/muster/proto/muster/v1"
)

// Apply enforces these, so changing one changes what an old log means.
const (
	// MaxKeyBytes bounds a stored key, its prefix included.
	MaxKeyBytes = 64 << 10
	// MaxValueBytes bounds a value or queue item in a request.
	MaxValueBytes = 8 << 20
	// MaxAppendedBytes bounds a value that has grown by appends.
	MaxAppendedBytes = 64 << 20
	// MaxBytes bounds an encoded request.
	MaxBytes = 24 << 20
	// MaxResultBytes bounds the keys and values in one response.
	MaxResultBytes = 1 << 30
	// maxOps bounds a transaction's compares and ops together, and a wait's keys.
	maxOps = 1 << 18
	// MaxPrefixCopiesBytes bounds what a prefix adds to a request, once it stands before every key.
	MaxPrefixCopiesBytes = 256 << 20
	// MaxDepth bounds the nesting of transactions.
	MaxDepth = 128
	// MaxLeaseTTLMillis is the longest lease, as in etcd.
	MaxLeaseTTLMillis = 9_000_000_000_000
	// MinLeaseTTLMillis is the shortest lease.
	MinLeaseTTLMillis = 500
	// MaxImportBytes bounds the keys and values of one import.
	MaxImportBytes = 8 << 30
	// MaxImportLeases bounds the leases of one import.
	MaxImportLeases = 1 << 22
	// maxWaiterBytes bounds the label of a wait.
	maxWaiterBytes = 256
	// maxLoginBytes bounds what an unauthenticated caller can leave in the queue for password hashing.
	maxLoginBytes = 4 << 10
)

// Validate returns why req can never succeed, or nil.
func Validate(req *pb.Request) *pb.Error {
	v := validator{prefixBytes: len(req.GetPrefix())}
	switch body := req.GetBody().(type) {
	case nil:
		return pb.Errorf(pb.Code_CODE_INVALID, "the request is empty, or of a kind that this version does not know")
	case *pb.Request_Txn:
		v.txn(body.Txn, 1)
	case *pb.Request_Wait:
		v.wait(body.Wait)
	case *pb.Request_LeaseGrant:
		v.ttl(body.LeaseGrant.GetTtlMs())
	case *pb.Request_ChangeMembers:
		v.memberChange(body.ChangeMembers)
	case *pb.Request_JobCommand:
		v.jobCommand(body.JobCommand)
	case *pb.Request_Login:
		v.limit("the login", body.Login.SizeVT()+len(req.GetCredential()), maxLoginBytes)
	case *pb.Request_Import:
		v.importStep(body.Import)
	}
	v.bound(nil)
	v.limit("the prefix, repeated for each key,", v.prefixBytes*v.ops, MaxPrefixCopiesBytes)
	if v.failure == nil {
		v.limit("the request", req.SizeVT(), MaxBytes)
	}
	return v.failure
}

// ValidateRange checks the key, or the range from key to end, that is selected below a prefix.
func ValidateRange(prefix, key, end []byte) *pb.Error {
	v := validator{prefixBytes: len(prefix)}
	v.selection(key, end)
	return v.failure
}

// ResultTooLarge is the error of a request whose response would pass MaxResultBytes.
func ResultTooLarge() *pb.Error {
	return pb.Errorf(pb.Code_CODE_TOO_LARGE,
		"the result is over the limit of %d bytes; ask for it in pages", MaxResultBytes)
}

// validator keeps the first failure.
type validator struct {
	prefixBytes int
	ops         int
	failure     *pb.Error
}

func (v *validator) fail(code pb.Code, format string, args ...any) {
	if v.failure == nil {
		v.failure = pb.Errorf(code, format, args...)
	}
}

func (v *validator) limit(what string, size, limit int) {
	if size > limit {
		v.fail(pb.Code_CODE_TOO_LARGE, "%s is %d bytes, over the limit of %d", what, size, limit)
	}
}

func (v *validator) count(n int) {
	if v.ops += n; v.ops > maxOps {
		v.fail(pb.Code_CODE_TOO_LARGE, "the request has more than %d keys or operations", maxOps)
	}
}

func (v *validator) bound(key []byte) {
	size := len(key)
	if v.prefixBytes > 0 {
		size += v.prefixBytes + len("/")
	}
	v.limit("the key with its prefix", size, MaxKeyBytes)
}

func (v *validator) key(key []byte) {
	if len(key)+v.prefixBytes == 0 {
		v.fail(pb.Code_CODE_INVALID, "the key is empty")
	}
	v.bound(key)
}

func (v *validator) selection(key, end []byte) {
	if len(end) == 0 {
		v.key(key)
		return
	}
	// A range that resumes after the longest key is one byte longer than it.
	v.bound(key[:max(len(key)-1, 0)])
	v.bound(end[:len(end)-1])
}

func (v *validator) write(key, value []byte) {
	v.key(key)
	v.limit("the value", len(value), MaxValueBytes)
}

// known refuses a value that is not from zero to last.
func known[E ~int32](v *validator, what string, value, last E) {
	if value < 0 || value > last {
		v.fail(pb.Code_CODE_INVALID, "%d is no known %s", value, what)
	}
}

func (v *validator) ttl(millis int64) {
	switch {
	case millis < MinLeaseTTLMillis:
		v.fail(pb.Code_CODE_INVALID, "a lease of %d ms is shorter than the minimum of %d ms", millis, MinLeaseTTLMillis)
	case millis > MaxLeaseTTLMillis:
		v.fail(pb.Code_CODE_TOO_LARGE,
			"a lease of %d ms is longer than the limit of %d ms", millis, int64(MaxLeaseTTLMillis))
	}
}

func (v *validator) wait(wait *pb.Wait) {
	v.count(len(wait.GetKeys()))
	v.limit("the waiter's name", len(wait.GetWaiter()), maxWaiterBytes)
	for _, key := range wait.GetKeys() {
		v.key(key)
	}
}

func (v *validator) txn(txn *pb.Txn, depth int) {
	if depth > MaxDepth {
		v.fail(pb.Code_CODE_TOO_LARGE, "transactions are nested more than %d deep", MaxDepth)
		return
	}
	v.count(len(txn.GetCompares()) + len(txn.GetSuccess()) + len(txn.GetFailure()))
	for _, compare := range txn.GetCompares() {
		v.compare(compare)
	}
	for _, op := range txn.GetSuccess() {
		v.op(op, depth)
	}
	for _, op := range txn.GetFailure() {
		v.op(op, depth)
	}
}

func (v *validator) compare(compare *pb.Compare) {
	v.selection(compare.GetKey(), compare.GetEnd())
	known(v, "relation", compare.GetRelation(), pb.Compare_RELATION_GREATER)
	switch compare.GetTarget().(type) {
	case nil:
		v.fail(pb.Code_CODE_INVALID, "a compare names nothing to compare with")
	case *pb.Compare_Present:
		if len(compare.GetEnd()) > 0 {
			v.fail(pb.Code_CODE_INVALID, "a compare of presence takes one key, not a range")
		}
	}
}

func (v *validator) op(op *pb.Op, depth int) {
	switch op := op.GetOp().(type) {
	case *pb.Op_Range:
		v.selection(op.Range.GetKey(), op.Range.GetEnd())
		known(v, "sort order", op.Range.GetSortBy(), pb.RangeOp_SORT_BY_VALUE)
	case *pb.Op_Put:
		v.write(op.Put.GetKey(), op.Put.GetValue())
	case *pb.Op_Delete:
		v.selection(op.Delete.GetKey(), op.Delete.GetEnd())
	case *pb.Op_Add:
		v.key(op.Add.GetKey())
		known(v, "encoding", op.Add.GetEncoding(), pb.AddOp_ENCODING_BIG_ENDIAN)
	case *pb.Op_Append:
		v.write(op.Append.GetKey(), op.Append.GetValue())
	case *pb.Op_Push:
		v.write(op.Push.GetKey(), op.Push.GetItem())
	case *pb.Op_Pop:
		v.key(op.Pop.GetKey())
	case *pb.Op_Lost:
		v.selection(op.Lost.GetKey(), op.Lost.GetEnd())
	case *pb.Op_QueueLength:
		v.key(op.QueueLength.GetKey())
	case *pb.Op_Txn:
		v.txn(op.Txn, depth+1)
	default:
		v.fail(pb.Code_CODE_INVALID, "an operation is empty, or of a kind that this version does not know")
	}
}
