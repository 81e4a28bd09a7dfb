package musterv1

// The ways in which a Login fails. A wrong name is not told from a wrong password.
var (
	ErrAuthOff = &Error{
		Code: Code_CODE_CONFLICT, AuthFailure: AuthFailure_AUTH_FAILURE_NOT_ENABLED, Message: "authentication is off",
	}
	ErrWrongPassword = &Error{
		Code: Code_CODE_UNAUTHENTICATED, AuthFailure: AuthFailure_AUTH_FAILURE_WRONG_PASSWORD, Message: "the user's name or password is wrong",
	}
)

// OnKeys reports whether the permission is to read or write a range of keys.
func (x *Permission) OnKeys() bool {
	return x.GetKind() >= Permission_KIND_READ && x.GetKind() <= Permission_KIND_READWRITE
}
