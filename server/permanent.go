package server

import (
	"errors"

	"github.com/muster/muster/server/disk"
)

// errPermanent is what permanent adds to an error's chain.
var errPermanent = errors.New("a restart cannot mend this")

type permanentError struct{ error }

func (e permanentError) Unwrap() []error { return []error{e.error, errPermanent} }

// permanent marks a failure that lasts until an operator acts. The message stays as it is.
func permanent(err error) error { return permanentError{err} }

// IsPermanent reports whether a member that failed with err, from [Start] or [Server.Failed], would fail in the
// same way after every restart. It is false when in doubt, since a needless restart does less harm than a missed one.
func IsPermanent(err error) bool {
	for _, cause := range []error{errPermanent, disk.ErrDamaged, disk.ErrNewerFormat, disk.ErrOtherLogStore, disk.ErrEtcdData} {
		if errors.Is(err, cause) {
			return true
		}
	}
	return false
}
