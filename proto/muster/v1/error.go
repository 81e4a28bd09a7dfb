package musterv1

import (
	"errors"
	"fmt"
)

// Errorf returns an Error with a formatted message.
func Errorf(code Code, format string, args ...any) *Error {
	return &Error{Code: code, Message: fmt.Sprintf(format, args...)}
}

// AsError returns the Error in err's chain. If there is none it returns nil,
// on which the getters still work.
func AsError(err error) *Error {
	found, _ := errors.AsType[*Error](err)
	return found
}

// Error is the message, with a warning if the outcome is unknown.
func (x *Error) Error() string {
	if x.GetOutcomeUnknown() {
		return x.GetMessage() + " (the write may or may not have been applied)"
	}
	return x.GetMessage()
}

// Is matches a target by code, or by OutcomeUnknown if the target has no code.
func (x *Error) Is(target error) bool {
	t, ok := target.(*Error)
	if !ok {
		return false
	}
	if t.GetCode() == Code_CODE_UNSPECIFIED {
		return t.GetOutcomeUnknown() && x.GetOutcomeUnknown()
	}
	return t.GetCode() == x.GetCode()
}
