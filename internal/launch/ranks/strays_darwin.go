package ranks

import "context"

// KillStrays finds none on macOS, where only the guard cleans up after a rank.
func KillStrays(context.Context, string) (int, error) { return 0, nil }
