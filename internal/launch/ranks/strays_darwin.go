package ranks

import "context"

// KillStrays finds none on macOS, where a rank's processes are up to its guard alone.
func KillStrays(context.Context, string) (int, error) { return 0, nil }
