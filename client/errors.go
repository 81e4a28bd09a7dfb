package client

import pb "github.com/muster/muster/proto/muster/v1"

// Test for these with errors.Is; the error that a call returns says more. A
// failed write changed nothing, unless it is ErrOutcomeUnknown or ErrResultLost.
var (
	// ErrInvalid means that the request can never succeed as it is.
	ErrInvalid = sentinel(pb.Code_CODE_INVALID, "invalid request")
	// ErrTooLarge means that a key, value or transaction is over its limit.
	ErrTooLarge = sentinel(pb.Code_CODE_TOO_LARGE, "over the size limit")
	// ErrNoSpace means that the store has reached its quota, and the write would make it larger.
	ErrNoSpace = sentinel(pb.Code_CODE_NO_SPACE, "the store is full")
	// ErrTooMany means that there are as many leases, watches or waits as are allowed.
	ErrTooMany = sentinel(pb.Code_CODE_TOO_MANY, "too many leases, watches or waits")
	// ErrNotANumber means that Add met text that is no integer, or that the sum overflows.
	ErrNotANumber = sentinel(pb.Code_CODE_NOT_A_NUMBER, "not a number")
	// ErrKeyNotFound means that the key does not exist.
	ErrKeyNotFound = sentinel(pb.Code_CODE_KEY_NOT_FOUND, "key not found")
	// ErrLeaseNotFound means that the lease expired, was revoked or never existed.
	ErrLeaseNotFound = sentinel(pb.Code_CODE_LEASE_NOT_FOUND, "lease not found")
	// ErrCompacted means that history no longer reaches back to the revision.
	ErrCompacted = sentinel(pb.Code_CODE_COMPACTED, "revision compacted")
	// ErrFutureRevision means that the store has not reached the revision.
	ErrFutureRevision = sentinel(pb.Code_CODE_FUTURE_REVISION, "revision in the future")
	// ErrFenced means that the round given to WithFence has ended, or that a
	// barrier has lost one of its callers.
	ErrFenced = sentinel(pb.Code_CODE_FENCED, "the round has ended")
	// ErrConflict means that the call contradicts another's, as by a barrier's size.
	ErrConflict = sentinel(pb.Code_CODE_CONFLICT, "conflicts with another caller")
	// ErrNotFound means that there is no such barrier, run, job, node, member or file.
	ErrNotFound = sentinel(pb.Code_CODE_NOT_FOUND, "not found")
	// ErrNodeAway means that the agent that has a job's files is connected to no member.
	ErrNodeAway = sentinel(pb.Code_CODE_NODE_AWAY, "the node's agent does not answer")
	// ErrUnsafe means that a change of members would have cost the cluster its quorum or its leader.
	ErrUnsafe = sentinel(pb.Code_CODE_UNSAFE, "the change would lose the quorum")
	// ErrBehind means that a learner has not caught up.
	ErrBehind = sentinel(pb.Code_CODE_BEHIND, "the learner has not caught up")
	// ErrUnauthenticated means that the password or token is wrong or missing.
	ErrUnauthenticated = sentinel(pb.Code_CODE_UNAUTHENTICATED, "not authenticated")
	// ErrPermissionDenied means that none of the user's roles allows the call.
	ErrPermissionDenied = sentinel(pb.Code_CODE_PERMISSION_DENIED, "permission denied")
	// ErrTimeout means that the context ended while nothing was known to be wrong with the cluster.
	ErrTimeout = sentinel(pb.Code_CODE_TIMEOUT, "timed out")
	// ErrNoQuorum means that the context ended while members answered, but too few to decide.
	ErrNoQuorum = sentinel(pb.Code_CODE_NO_QUORUM, "no quorum")
	// ErrUnreachable means that the context ended while no member answered. It
	// comes at once if TLS fails at every endpoint, and has never worked.
	ErrUnreachable = sentinel(pb.Code_CODE_UNREACHABLE, "no member is reachable")
	// ErrClosed means that the client was closed.
	ErrClosed = sentinel(pb.Code_CODE_CLOSED, "closed")
	// ErrResultLost means that the write was applied, but its reply was lost
	// and was too large to keep for the retry.
	ErrResultLost = sentinel(pb.Code_CODE_RESULT_LOST, "applied, but the result is lost")

	// ErrOutcomeUnknown comes on top of another error: the write may have been
	// applied, or may yet be, but not more than once.
	ErrOutcomeUnknown error = &pb.Error{Message: "outcome unknown", OutcomeUnknown: true}
)

func sentinel(code pb.Code, message string) error { return &pb.Error{Code: code, Message: message} }

// permanent reports whether every repeat of a failed call would fail too. A refused
// password or permission is not permanent, since an administrator may fix it.
func permanent(err error) bool {
	switch failure := pb.AsError(err); failure.GetCode() {
	case pb.Code_CODE_CLOSED, pb.Code_CODE_FENCED, pb.Code_CODE_INVALID, pb.Code_CODE_TOO_LARGE:
		return true
	default:
		// A client that has a password logs in again, so this token was given to it.
		return failure.GetAuthFailure() == pb.AuthFailure_AUTH_FAILURE_BAD_TOKEN
	}
}
