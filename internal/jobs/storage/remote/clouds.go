package remote

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"strings"

	gcs "cloud.google.com/go/storage"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore"
	"github.com/Azure/azure-sdk-for-go/sdk/azidentity"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/container"
	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/config"
	"github.com/aws/aws-sdk-go-v2/credentials"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/smithy-go"
	"github.com/aws/smithy-go/logging"
	"github.com/aws/smithy-go/middleware"
	"gocloud.dev/blob"
	"gocloud.dev/blob/azureblob"
	"gocloud.dev/blob/gcsblob"
	"gocloud.dev/blob/s3blob"

	"github.com/muster/muster/internal/jobs/storage"
	pb "github.com/muster/muster/proto/muster/v1"
)

func openS3(ctx context.Context, cfg storage.Config) (*blob.Bucket, error) {
	options := []func(*config.LoadOptions) error{
		config.WithRegion(cfg.Block.GetRegion()), config.WithDefaultRegion("us-east-1"),
		config.WithBaseEndpoint(cfg.Block.GetEndpointUrl()),
		config.WithLogger(logging.Nop{}),
	}
	if key := cfg.Secrets[pb.SecretAccessKey]; key != "" {
		static := credentials.NewStaticCredentialsProvider(key, cfg.Secrets[pb.SecretSecretKey], "")
		options = append(options, config.WithCredentialsProvider(static))
	}
	loaded, err := config.LoadDefaultConfig(ctx, options...)
	if err != nil {
		return nil, err
	}
	client := s3.NewFromConfig(loaded, retryS3, func(o *s3.Options) {
		o.APIOptions = append(o.APIOptions, leaveNoParts)
		// Other vendors' servers have no host name for each bucket, and may lack the newer checksums.
		if o.BaseEndpoint != nil {
			o.UsePathStyle, o.RequestChecksumCalculation = true, aws.RequestChecksumCalculationWhenRequired
		}
	})
	return s3blob.OpenBucket(ctx, client, cfg.Block.GetBucket(), &s3blob.Options{
		RequestChecksumCalculation: client.Options().RequestChecksumCalculation,
	})
}

// leaveNoParts frees the parts of an abandoned upload, which S3 would keep and charge for. gocloud abandons an upload
// by cancelling the context of every request, including the one that aborts the upload.
func leaveNoParts(stack *middleware.Stack) error {
	var extend func(context.Context) (context.Context, context.CancelFunc)
	switch stack.ID() {
	case "CreateMultipartUpload", "UploadPart": // the abort needs the first's id, and must follow the second
		extend = inFlightContext
	case "AbortMultipartUpload":
		extend = cleanUpContext
	default:
		return nil
	}
	return stack.Initialize.Add(middleware.InitializeMiddlewareFunc("LeaveNoParts",
		func(ctx context.Context, in middleware.InitializeInput,
			next middleware.InitializeHandler) (middleware.InitializeOutput, middleware.Metadata, error) {
			ctx, cancel := extend(ctx)
			defer cancel()
			return next.HandleInitialize(ctx, in)
		}), middleware.Before)
}

func openGCS(ctx context.Context, cfg storage.Config) (*blob.Bucket, error) {
	client, err := gcs.NewClient(ctx, gcs.WithJSONReads())
	if err != nil {
		return nil, err
	}
	// Uploads ignore WithMaxAttempts, and would silently retry throughout an outage.
	client.SetRetry(gcs.WithPolicy(gcs.RetryAlways), gcs.WithMaxAttempts(tries),
		gcs.WithErrorFunc(func(err error) bool { return !unreachable(err) && gcs.ShouldRetry(err) }))
	return gcsblob.OpenBucket(ctx, nil, cfg.Block.GetBucket(), &gcsblob.Options{Client: client})
}

func openAzure(ctx context.Context, cfg storage.Config) (*blob.Bucket, error) {
	client, err := azureClient(cfg)
	if err != nil {
		return nil, err
	}
	return azureblob.OpenBucket(ctx, client, nil)
}

func azureClient(cfg storage.Config) (*container.Client, error) {
	options := &container.ClientOptions{}
	options.Retry.MaxRetries, options.Retry.RetryDelay, options.Retry.MaxRetryDelay = tries-1, firstPause, maxPause
	options.Retry.ShouldRetry = func(resp *http.Response, err error) bool {
		if err != nil {
			return !unreachable(err)
		}
		return busy(resp.StatusCode)
	}
	if cfg.Block.GetAccountUrl() == "" {
		connection := cmp.Or(cfg.Secrets[pb.SecretConnectionString], os.Getenv("AZURE_STORAGE_CONNECTION_STRING"))
		if connection == "" {
			return nil, errors.New("the connection string is not known here; set AZURE_STORAGE_CONNECTION_STRING")
		}
		return container.NewClientFromConnectionString(connection, cfg.Block.GetContainer(), options)
	}
	account, err := url.Parse(cfg.Block.GetAccountUrl())
	if err != nil {
		return nil, err
	}
	at := account.JoinPath(cfg.Block.GetContainer()).String()
	// The environment's account key only signs requests, but its tokens would be sent to the host, so they are used
	// only with Azure's own hosts.
	ownHost := cfg.AtAzure()
	credential := cmp.Or(cfg.Secrets[pb.SecretCredential], os.Getenv("AZURE_STORAGE_KEY"))
	if ownHost {
		credential = cmp.Or(credential, os.Getenv("AZURE_STORAGE_SAS_TOKEN"))
	}
	switch query, _ := url.ParseQuery(strings.TrimPrefix(credential, "?")); {
	case query.Has("sig"):
		return container.NewClientWithNoCredential(at+"?"+strings.TrimPrefix(credential, "?"), options)
	case credential != "":
		// An emulator has the account's name in its path.
		name, _, _ := strings.Cut(cmp.Or(strings.Trim(account.Path, "/"), account.Hostname()), ".")
		key, err := container.NewSharedKeyCredential(name, credential)
		if err != nil {
			return nil, errors.New("the credential is neither an account key nor a SAS token")
		}
		return container.NewClientWithSharedKeyCredential(at, key, options)
	case !ownHost:
		return nil, errors.New(
			"account_url is not Azure's own, so it needs the block's credential or AZURE_STORAGE_KEY")
	}
	identity, err := azidentity.NewDefaultAzureCredential(nil)
	if err != nil {
		return nil, err
	}
	return container.NewClient(at, identity, options)
}

// shortError keeps an error's cause, without the request ids and full responses that the SDKs add.
func shortError(err error) error {
	if refused, ok := errors.AsType[*azcore.ResponseError](err); ok {
		return fmt.Errorf("the server answers %d %s", refused.StatusCode, refused.ErrorCode)
	}
	if refused, ok := errors.AsType[smithy.APIError](err); ok {
		return fmt.Errorf("the server answers %s: %s", refused.ErrorCode(), refused.ErrorMessage())
	}
	if failed, ok := errors.AsType[*url.Error](err); ok {
		return failed.Err
	}
	return err
}
