package musterv1

import "strings"

// Word is the alarm's kind as etcd spells it, such as CORRUPT.
func (x *Alarm) Word() string { return strings.TrimPrefix(x.GetKind().String(), "KIND_") }
