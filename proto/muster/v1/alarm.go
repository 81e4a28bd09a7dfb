package musterv1

import "strings"

// Name is the alarm's kind as etcd spells it, such as CORRUPT.
func (x *Alarm) Name() string { return strings.TrimPrefix(x.GetKind().String(), "KIND_") }
