package checks

import pb "github.com/muster/muster/proto/muster/v1"

// The ways in which a Login fails. A wrong name and a wrong password give the same error.
var (
	ErrAuthOff = &pb.Error{
		Code: pb.Code_CODE_CONFLICT, AuthFailure: pb.AuthFailure_AUTH_FAILURE_NOT_ENABLED,
		Message: "authentication is off",
	}
	ErrWrongPassword = &pb.Error{
		Code: pb.Code_CODE_UNAUTHENTICATED, AuthFailure: pb.AuthFailure_AUTH_FAILURE_WRONG_PASSWORD,
		Message: "the user's name or password is wrong",
	}
)
