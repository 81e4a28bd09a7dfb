// Package checks has moved to fsm/checks.
package checks

import "github.com/muster/muster/fsm/checks"

// MaxNodes is checks.MaxNodes.
const MaxNodes = checks.MaxNodes
